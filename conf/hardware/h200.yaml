name: h200
label: H200
card: true
memory_gib: 140
bandwidth_gbs: 4800
tflops: 989
vector_tflops: 67
link_gbs: 450
