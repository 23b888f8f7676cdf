name: m4_max
label: M4 Max
memory_gib: 128
bandwidth_gbs: 546
tflops: 17
processor: metal
