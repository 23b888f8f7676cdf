name: rtx_3090
label: RTX 3090
card: true
memory_gib: 24
bandwidth_gbs: 936
tflops: 71
vector_tflops: 35.6
link_gbs: 32
