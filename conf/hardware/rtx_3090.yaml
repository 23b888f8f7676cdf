name: rtx_3090
label: RTX 3090
card: true
memory_gib: 24
