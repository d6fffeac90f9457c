"""Everything that talks to pytest. NumPy is imported only once a test has the marker."""
