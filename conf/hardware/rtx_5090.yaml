name: rtx_5090
label: RTX 5090
card: true
memory_gib: 31.8
