rule: block
