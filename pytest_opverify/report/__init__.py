"""The result record, and what is rendered from it."""
