"""Ready cases for standard operators: `pytest --pyargs pytest_opverify.catalog`."""

from pytest_opverify.catalog.spelling import Difference, Spelling

__all__ = ["Difference", "Spelling"]
