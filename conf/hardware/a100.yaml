name: a100
label: A100 80GB
card: true
memory_gib: 80
bandwidth_gbs: 2039
tflops: 312
vector_tflops: 19.5
link_gbs: 300
