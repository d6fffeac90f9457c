"""`--op-expect`: the files of known failures, the cases that they match, and their upkeep."""
