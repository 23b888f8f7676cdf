name: b200
label: B200
card: true
memory_gib: 179
bandwidth_gbs: 8000
tflops: 2250
link_gbs: 900
