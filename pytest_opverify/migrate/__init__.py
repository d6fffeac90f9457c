"""`python -m pytest_opverify migrate`: turns `create_test_class` loops into marked classes."""
