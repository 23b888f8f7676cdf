name: threshold
threshold: 0.4
