name: h200
label: H200
card: true
memory_gib: 140
