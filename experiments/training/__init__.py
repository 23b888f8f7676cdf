"""The text that a drafter is trained on."""
