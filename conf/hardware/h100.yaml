name: h100
label: H100
card: true
memory_gib: 79.6
bandwidth_gbs: 3350
tflops: 989
vector_tflops: 67
link_gbs: 450
