name: cpu_server
label: a 64-core server with twelve channels of DDR5
memory_gib: 768
bandwidth_gbs: 460
tflops: 12
