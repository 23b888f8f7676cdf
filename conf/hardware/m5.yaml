name: m5
label: M5
memory_gib: 32
bandwidth_gbs: 153
tflops: 17.5
vector_tflops: 4.5
processor: metal
