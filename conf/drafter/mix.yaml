# Lookup where it has a long match, and DSpark elsewhere.
name: mix
