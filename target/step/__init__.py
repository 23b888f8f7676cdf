"""One step's inputs, and its recording and replay."""
