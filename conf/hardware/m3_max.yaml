name: m3_max
label: M3 Max
memory_gib: 128
bandwidth_gbs: 400
tflops: 14
processor: metal
