"""The part of the set that is scored. Nothing may be tuned on it."""
