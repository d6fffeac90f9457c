"""torch's spellings."""

from pytest_opverify.catalog.operators import OPERATORS
from pytest_opverify.catalog.tables.torch import basic, further

BY_NAME = OPERATORS
SPELLINGS = {**basic.SPELLINGS, **further.SPELLINGS}
