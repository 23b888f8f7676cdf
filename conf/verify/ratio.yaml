rule: ratio
