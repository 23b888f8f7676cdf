name: dgx_spark
label: DGX Spark
memory_gib: 120
bandwidth_gbs: 273
tflops: 100
vector_tflops: 31
processor: gpu
