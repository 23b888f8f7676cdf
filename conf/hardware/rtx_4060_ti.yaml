name: rtx_4060_ti
label: RTX 4060 Ti
card: true
memory_gib: 16
bandwidth_gbs: 288
tflops: 44
vector_tflops: 22
link_gbs: 16
