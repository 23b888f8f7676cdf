"""The APIs that the server speaks. Each reads its requests into one form, and writes one stream of reply parts."""
