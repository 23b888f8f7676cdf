"""Loading a target and its drafter: options, headers, the memory plan, then the weights."""
