name: m4
label: M4
memory_gib: 32
bandwidth_gbs: 120
tflops: 4.3
processor: metal
