"""Verdicts on arrays. Knows neither pytest nor any framework."""
