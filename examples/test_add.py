"""One operator, reached by its API name and by its registry name and slots."""

import numpy as np

from pytest_opverify import assert_close, op_case


@op_case("add", ref=np.add)
def test_add(op, gen):
    """Runs on every installed backend that has `add`, in each dtype that it declares."""
    op.check(gen((12, 34)), gen((12, 34)))
    op.check(gen((5, 1, 3)), gen((4, 3)))


@op_case("elementwise_add", backends="paddle", modes="all")
def test_add_by_slots(op, scope, gen):
    """Each case has a scope of its own, and the comparison never broadcasts."""
    scope["x"], scope["y"] = gen((2, 3, 4)), gen(3)
    op.run(scope, inputs={"X": "x", "Y": "y"}, outputs={"Out": "sum"}, attrs={"axis": 1})
    assert_close(scope["sum"], scope["x"] + scope["y"][:, None])
