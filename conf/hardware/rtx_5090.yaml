name: rtx_5090
label: RTX 5090
card: true
memory_gib: 31.8
bandwidth_gbs: 1792
tflops: 210
vector_tflops: 105
link_gbs: 64
