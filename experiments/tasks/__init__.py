"""One module for each `task=NAME` that studies or trains a drafter."""
