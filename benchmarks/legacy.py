"""Times `OpTest.check_grad` on 10,000 elements, beside the old method of two runs for each."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from timing import best

CALLS = {
    "relu": {"X": (100, 100)},
    "tanh": {"X": (100, 100)},
    "softmax": {"X": (100, 100)},
    "elementwise_mul": {"X": (100, 100), "Y": (100, 100)},
    "matmul_v2": {"X": (100, 100), "Y": (100, 100)},
}
TEST = """
from op_test import OpTest

class Timed(OpTest):
    def test_it(self):
        WORK(self)
"""


def two_runs_for_each(test: Any) -> None:
    """OpTest's method at its leanest: one operator object, and one element written in place."""
    import paddle
    from testsuite import create_op, set_input

    scope, place, step = paddle.base.core.Scope(), paddle.CPUPlace(), 0.005
    op = create_op(scope, test.op_type, test.inputs, test.outputs, {})
    set_input(scope, op, test.inputs, place)
    tensor = scope.find_var("X").get_tensor()
    gradient = np.zeros(test.inputs["X"].size)
    for position in range(gradient.size):
        origin = tensor._get_float_element(position)
        for sign in (1, -1):
            tensor._set_float_element(position, origin + sign * step)
            op.run(scope, place)
            loss = np.array(scope.find_var("Out").get_tensor()).mean()
            gradient[position] += sign * loss / (2 * step)
        tensor._set_float_element(position, origin)


def work(test: Any) -> None:
    rng = np.random.default_rng(0)
    for test.op_type, shapes in CALLS.items():
        test.inputs = {
            k: rng.uniform(-1, 1, shape).astype("float32") for k, shape in shapes.items()
        }
        test.outputs = {"Out": test.inputs["X"]}
        # In turns, so that both meet the same spells of a busy machine.
        rounds = [
            (
                best(lambda: test.check_grad(["X"], "Out"), 10),
                best(lambda: two_runs_for_each(test), 1),
            )
            for _ in range(3)
        ]
        ours, theirs = map(min, zip(*rounds, strict=True))
        line = f"{ours * 1e3:.1f} ms, two runs for each {theirs:.2f} s: {theirs / ours:.0f}x"
        print(f"\n{test.op_type}: {line}", end="")


class Lend:
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[0].module.WORK = work


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "test_timed.py")
        path.write_text(TEST)
        flags = ["-qs", "-p", "pytest_opverify", "-p", "no:cacheprovider", "--op-legacy"]
        return pytest.main([*flags, "--op-strict", str(path)], [Lend()])


if __name__ == "__main__":
    sys.exit(main())
