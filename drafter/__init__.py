"""What guesses ahead of the target."""
