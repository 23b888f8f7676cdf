name: mi300x
label: MI300X
card: true
memory_gib: 192
bandwidth_gbs: 5300
tflops: 1307
vector_tflops: 163
link_gbs: 448
