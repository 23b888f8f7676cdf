name: m5_max
label: M5 Max
memory_gib: 128
bandwidth_gbs: 614
tflops: 70
vector_tflops: 18
processor: metal
