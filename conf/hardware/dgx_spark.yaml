name: dgx_spark
label: DGX Spark
memory_gib: 128
bandwidth_gbs: 273
tflops: 100
