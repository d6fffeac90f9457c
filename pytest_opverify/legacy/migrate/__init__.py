"""Turns Paddle's wrapper classes and `create_test_class` loops into marked classes."""
