name: h100
label: H100
card: true
memory_gib: 79.6
