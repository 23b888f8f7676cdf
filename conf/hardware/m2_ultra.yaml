name: m2_ultra
label: M2 Ultra
memory_gib: 192
bandwidth_gbs: 800
tflops: 27
processor: metal
