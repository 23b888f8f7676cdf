# Lookup where it has a long match, and the target's usual drafter or that of drafter.path elsewhere.
name: mix
