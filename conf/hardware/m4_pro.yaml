name: m4_pro
label: M4 Pro
memory_gib: 64
bandwidth_gbs: 273
tflops: 8.5
processor: metal
