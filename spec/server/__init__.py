"""An OpenAI-compatible server on the loop. docs/serving.md describes it."""
