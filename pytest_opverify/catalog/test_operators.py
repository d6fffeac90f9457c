"""A class of tests for each operator, under its name: `test_operators.py::sqrt::test_explore`."""

from pytest_opverify.catalog.operators import OPERATORS
from pytest_opverify.catalog.suite import class_of

# No other code may live here, since these names hide built-in ones such as `abs` and `any`.
globals().update({name: class_of(operator, __name__) for name, operator in OPERATORS.items()})
