"""The released surface. A test here may be added, but none may be changed to let a change pass."""
