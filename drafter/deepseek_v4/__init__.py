"""DeepSeek V4's own drafters, which are made of its layers: DSpark, and the previews' MTP."""
