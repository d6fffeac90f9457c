import textwrap

import pytest

IMPORTS = """\
import unittest
import paddle
from op_test import OpTest, convert_float_to_uint16, convert_uint16_to_float
"""

# Subclasses change one thing each.
SQUARE = """
class Square(OpTest):
    __test__ = False
    shape, dtype, error = (10, 10), np.float32, 0

    def __init_subclass__(cls):
        cls.__test__ = True

    def setUp(self):
        self.op_type = "square"
        self.x = np.random.uniform(0.5, 1, self.shape).astype(self.dtype)
        self.inputs = {"X": self.x}
        self.outputs = {"Out": self.x**2 + self.dtype(self.error)}
        self.adjust()

    def adjust(self): pass
"""


@pytest.fixture
def old(project, paddle):
    """Writes a file of the old kind, with the flag in the ini file."""
    project.ini("op_legacy = true")

    def write(source, name="test_it"):
        return project.write(IMPORTS + SQUARE + textwrap.dedent(source), name)

    return write
