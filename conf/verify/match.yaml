rule: match
