"""Paddle's spellings. `kernel` names the registry's kernel that gives the dtypes."""

from pytest_opverify.catalog.operators import OPERATORS
from pytest_opverify.catalog.tables.paddle import arrays, basic, models

BY_NAME = OPERATORS
SPELLINGS = {**basic.SPELLINGS, **models.SPELLINGS, **arrays.SPELLINGS}
