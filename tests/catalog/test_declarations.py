"""What the catalog holds, whatever the backend."""

import re
import subprocess
import sys

import numpy as np
import pytest

from pytest_opverify.__main__ import main
from pytest_opverify.catalog.operators import FAMILIES, OPERATORS
from pytest_opverify.catalog.spelling import is_among
from pytest_opverify.core.data import Gen
from pytest_opverify.core.trees import leaves

NAMES = [name for op in OPERATORS.values() for name in (op.name, *op.aliases.split())]

ARRAY_API = """
abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_invert
bitwise_or bitwise_right_shift bitwise_xor ceil clip conj copysign cos cosh divide equal exp expm1
floor floor_divide greater greater_equal hypot imag isfinite isinf isnan less less_equal log log1p
log2 log10 logaddexp logical_and logical_not logical_or logical_xor maximum minimum multiply
negative nextafter not_equal positive pow real reciprocal remainder round sign signbit sin sinh
square sqrt subtract tan tanh trunc
cumulative_prod cumulative_sum max mean min prod std sum var
argmax argmin count_nonzero nonzero searchsorted where argsort sort
isin unique_all unique_counts unique_inverse unique_values
broadcast_arrays broadcast_to concat expand_dims flip moveaxis permute_dims repeat reshape roll
squeeze stack tile unstack
take take_along_axis all any diff matmul tensordot vecdot
"""


def test_it_has_the_functions_of_the_array_api():
    assert set(ARRAY_API.split()) <= set(NAMES)


def test_no_two_operators_share_a_name():
    assert len(set(NAMES)) == len(NAMES)
    assert sum(map(len, FAMILIES.values())) == len(OPERATORS) >= 150


def test_the_command_lists_every_name_under_its_family(capsys):
    assert main(["catalog"]) == 0
    *listing, total = capsys.readouterr().out.splitlines()
    assert total == f"{len(OPERATORS)} operators"
    assert [line[:-1] for line in listing if line.endswith(":")] == list(FAMILIES)
    assert re.findall(r"(?<=[ /])\w+", "\n".join(listing)) == NAMES


def test_the_manual_states_their_number(root):
    for page in ("README.md", "docs/catalog.md"):
        assert f"{len(OPERATORS)} operators" in (root / page).read_text("utf-8")


def test_without_scipy_it_names_the_extra():
    code = "import sys; sys.modules['scipy'] = None; import pytest_opverify.__main__ as m; "
    run = subprocess.run(
        [sys.executable, "-c", code + "sys.exit(m.main(['catalog']))"],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 2
    assert 'pip install "pytest-opverify[catalog]"' in run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize(
    ("name", "args", "attrs", "value"),
    [
        ("i0", [[np.inf, -np.inf, 0, 712]], {}, [np.inf, np.inf, 1, 2.4684e307]),
        ("i1", [[np.inf, -np.inf, 1]], {}, [np.inf, -np.inf, 0.56516]),
        ("gammaln", [[-np.inf, 5e-324, 5]], {}, [np.inf, 744.44, np.log(24)]),
        ("lcm", [[4, -6, 2**62]], {"y": np.float64(6)}, [12, 6, 6 * 2.0**62]),
        ("conv1d", [[[[1, 2, 3]]], [[[10, 1]]]], {"padding": 1}, [[[1, 12, 23, 30]]]),
        ("interpolate_linear", [[[[0, 3]]]], {"size": (4,), "align_corners": True}, [[range(4)]]),
        ("ctc_loss", [[[[0, 0]], [[0, 0]]]], {"labels": np.array([[1]])}, [-np.log(0.75)]),
        ("causal_softmax", [[[0, 9], [0, 0]]], {}, [[1, 0], [0.5, 0.5]]),
        ("max_pool1d", [[[[-3, -1, -2]]]], {"size": 2, "stride": 2, "padding": 1}, [[[-3, -1]]]),
    ],
)
def test_references_that_are_our_own(name, args, attrs, value):
    with np.errstate(all="ignore"):
        found = OPERATORS[name].ref(*(np.array(arg, float) for arg in args), **attrs)
    np.testing.assert_allclose(found, value, rtol=1e-4)


@pytest.mark.parametrize("dtype", map(np.dtype, ["bool", "uint8"]), ids=str)
def test_no_seed_gives_examples_that_a_constant_would_pass(dtype):
    """Such a case proves nothing, and fails. These dtypes have the fewest values."""
    for operator in (op for op in OPERATORS.values() if is_among(dtype, op.dtypes)):
        for seed in range(40):
            gen = Gen(dtype, seed, operator.name)
            calls = [call.made(gen) for call in operator.calls]
            results = leaves([operator.ref(*args, **attrs) for args, attrs in calls])
            values = np.concatenate([np.ravel(result) for result in results])
            assert values.any() and not (values.dtype == bool and values.all()), operator.name


def test_the_other_commands_do_not_wait_for_numpy():
    code = "import sys, pytest_opverify.__main__; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
