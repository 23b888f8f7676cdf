"""What the settings share with the drafters. It lies here so that checking them needs no torch."""

LONGEST_BLOCK = 32  # for a drafter that has no trained block
MOST_SHORTLIST = 256
LOSS_NAMES = "distill", "overlap", "pace", "paper"
