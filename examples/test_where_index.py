"""An int64 output whose shape depends on the data. An empty result has a shape too."""

import numpy as np
import pytest

from pytest_opverify import assert_close, op_case

pytestmark = op_case("where_index", ref=np.argwhere, backends="paddle", dtypes="bool", modes="all")


@pytest.mark.parametrize("shape", [(7,), (4, 5), (3, 2, 4)], ids=["rank1", "rank2", "rank3"])
def test_where_index(op, gen, shape):
    op.check(gen(shape))


def test_all_false(op, scope):
    scope["Condition"] = np.zeros(3, bool)
    scope["Out"] = np.zeros((3, 1), "int64")  # a stale result, which the kernel must replace
    op.run(scope, inputs={"Condition": "Condition"}, outputs={"Out": "Out"})
    nothing = np.empty((0, 1), "int64")
    assert_close(scope["Out"], nothing)
    op.check(np.zeros(3, bool), expect=nothing)  # an empty result verifies only when stated so
