"""What the training of any drafter shares."""
