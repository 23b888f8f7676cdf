name: rtx_4090
label: RTX 4090
card: true
memory_gib: 24
bandwidth_gbs: 1008
tflops: 165
vector_tflops: 82.6
link_gbs: 32
