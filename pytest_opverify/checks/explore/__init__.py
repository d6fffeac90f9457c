"""`op.explore`: derives edge cases from one example call, checks each, and shrinks failures."""
