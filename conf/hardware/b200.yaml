name: b200
label: B200
card: true
memory_gib: 179
