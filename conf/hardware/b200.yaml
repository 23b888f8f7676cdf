name: b200
label: B200
card: true
memory_gib: 179
bandwidth_gbs: 7700
tflops: 2250
vector_tflops: 75
link_gbs: 900
