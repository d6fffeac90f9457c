"""Two shortcuts for large arrays. Their verdicts are those of the plain comparison."""
