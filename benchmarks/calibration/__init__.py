"""The part of the set on which constants and rules are chosen."""
