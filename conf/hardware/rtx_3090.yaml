name: rtx_3090
label: RTX 3090
card: true
memory_gib: 24
bandwidth_gbs: 936
tflops: 71
link_gbs: 32
