"""A class of tests for each operator, under its name: `test_operators.py::sqrt::test_explore`."""

from pytest_opverify.catalog.operators import OPERATORS
from pytest_opverify.catalog.suite import class_of

globals().update({name: class_of(operator, __name__) for name, operator in OPERATORS.items()})
