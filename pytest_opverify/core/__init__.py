"""The values that a case is made of. Knows neither pytest nor any framework."""
