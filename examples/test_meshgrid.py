"""List inputs and outputs, in each place's own dtypes. A place that has none is reported."""

import numpy as np
import pytest

from pytest_opverify import op_case


@op_case("meshgrid", backends="paddle", ref=lambda *xs: np.meshgrid(*xs, indexing="ij"))
@pytest.mark.parametrize("sizes", [(100, 200), (100, 300)])
def test_meshgrid(op, gen, sizes):
    op.check(*[gen(n) for n in sizes])
