name: m3_ultra
label: M3 Ultra
memory_gib: 512
bandwidth_gbs: 819
tflops: 28
processor: metal
