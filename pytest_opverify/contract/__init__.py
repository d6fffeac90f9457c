"""What every backend must do, as tests: `pytest --pyargs pytest_opverify.contract`."""
