name: cpu_desktop
label: a 16-core desktop with two channels of DDR5
memory_gib: 128
bandwidth_gbs: 90
tflops: 4
