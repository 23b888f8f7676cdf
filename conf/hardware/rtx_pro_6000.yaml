name: rtx_pro_6000
label: RTX PRO 6000
card: true
memory_gib: 95.6
bandwidth_gbs: 1792
tflops: 468
vector_tflops: 125
link_gbs: 64
