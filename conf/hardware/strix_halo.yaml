name: strix_halo
label: Strix Halo
memory_gib: 128
bandwidth_gbs: 256
tflops: 59
vector_tflops: 29.7
processor: gpu
