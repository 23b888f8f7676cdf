name: l40s
label: L40S
card: true
memory_gib: 45
bandwidth_gbs: 864
tflops: 362
vector_tflops: 91.6
link_gbs: 32
