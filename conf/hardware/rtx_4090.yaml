name: rtx_4090
label: RTX 4090
card: true
memory_gib: 24
