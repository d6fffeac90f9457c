"""Stand-ins for Paddle's OpTest harness, and the migration away from `create_test_class`."""
