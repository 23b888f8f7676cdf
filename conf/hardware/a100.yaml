name: a100
label: A100 80GB
card: true
memory_gib: 80
