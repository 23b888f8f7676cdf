"""The structure of a model's reply: how it is parsed, and how a grammar constrains it."""
