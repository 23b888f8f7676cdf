"""What every other part needs: errors, files and progress."""
