import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_opverify.core.data import Gen
from pytest_opverify.core.dtypes import _BY_NAME

DTYPES = list(_BY_NAME.values())


def gen_for(dtype, seed=0):
    return Gen(np.dtype(dtype), seed, "key")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_data_is_never_all_zero_or_all_alike(dtype):
    for seed in range(20):
        gen = gen_for(dtype, seed)
        scalar, pair = gen(()), gen(2)
        assert isinstance(scalar, np.ndarray)
        assert (scalar.shape, scalar.dtype, pair.dtype) == ((), dtype, dtype)
        assert scalar.item() != 0
        assert pair[0] != pair[1]
        assert np.isfinite(pair.astype(complex)).all()
    assert gen((0, 3)).shape == (0, 3)


@given(
    st.sampled_from(["float16", "bfloat16", "float32", "float64", "int8", "uint8", "int64"]),
    st.floats(-100, 100),
    st.floats(2, 1e6),
)
def test_values_stay_in_range_after_rounding(dtype, low, width):
    high = max(low, 0) + width
    values = gen_for(dtype)(500, low=low, high=high).astype("float64")
    assert low <= values.min() and values.max() < high


@pytest.mark.parametrize(
    ("dtype", "bounds", "least", "most"),
    [
        ("int32", {"low": 1}, 1, 49),
        ("int32", {"low": 100}, 100, 199),
        ("int32", {"high": -60}, -160, -61),
        ("uint8", {"low": -5, "high": 5}, 0, 4),
        ("int64", {"low": 2**62 + 1, "high": np.int64(2**62 + 3)}, 2**62 + 1, 2**62 + 2),
        ("uint64", {"low": 2**64 - 2, "high": 2**64}, 2**64 - 2, 2**64 - 1),
        ("float16", {"low": 1, "high": 1.001}, 1, 1 + 2**-10),
        ("bool", {}, False, True),
    ],
)
def test_the_whole_range_is_used(dtype, bounds, least, most):
    values = gen_for(dtype)(5000, **bounds).tolist()
    assert (min(values), max(values)) == (least, most)


def test_the_widest_range_does_not_overflow():
    assert np.isfinite(gen_for("float64")(100, low=-1.7e308, high=1.7e308)).all()


def test_complex_values_have_both_parts():
    values = gen_for("complex64")(10)
    assert values.imag.all() and (values.real != values.imag).all()


def test_indices_into_an_axis_of_one_may_be_zero():
    assert gen_for("float32")(2, low=0, high=1, dtype="int64").tolist() == [0, 0]


@pytest.mark.parametrize(
    ("dtype", "args", "message"),
    [
        ("int32", (3, 0, 1), "the only int32 value in .* is zero"),
        ("int32", (3, 0.1, 0.9), "no int32 value lies in"),
        ("uint8", (3, -5, -1), "no uint8 value lies in"),
        ("float32", (3, 1, 1), "no float32 value lies in"),
        ("float16", (3, 1e6, 1e7), "no float16 value lies in"),
        ("float32", (3, 0, np.inf), "finite real numbers"),
        ("float32", (-1,), "is not a shape"),
        ("float32", (2.5,), "is not a shape"),
        ("float32", ("ab",), "is not a shape"),
    ],
)
def test_impossible_requests(dtype, args, message):
    with pytest.raises(ValueError, match=message):
        gen_for(dtype)(*args)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_normal_data_is_finite_and_telling_in_every_dtype(dtype):
    for seed in range(20):
        gen = gen_for(dtype, seed)
        scalar, pair, huge = gen.normal(), gen.normal(2), gen.normal(100, std=1e308)
        assert isinstance(scalar, np.ndarray)
        assert (scalar.shape, scalar.dtype, pair.dtype) == ((), dtype, dtype)
        assert scalar.item() != 0 and pair[0] != pair[1]
        assert np.isfinite(huge.astype(complex)).all()
    assert gen.normal((0, 3)).shape == (0, 3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "int16", "complex64"])
def test_normal_data_has_its_mean_and_spread(dtype):
    values = gen_for(dtype).normal(40_000, mean=5, std=10).astype(complex)
    for part in [values.real, values.imag] if dtype == "complex64" else [values.real]:
        assert abs(part.mean() - 5) < 0.2 and abs(part.std() - 10) < 0.2
        assert abs(part - 5).max() > 30


@pytest.mark.parametrize(
    ("dtype", "args", "message"),
    [
        ("float32", (3, 0, 0), "`std` is above zero"),
        ("float32", (3, np.nan), "finite real numbers"),
        ("float32", (3, 1j), "finite real numbers"),
        ("float32", (3, 0, "float32"), "finite real numbers"),
        ("float32", (-1,), "is not a shape"),
        ("float16", (3, 1e6), "outside the range of float16"),
        ("int8", (3, 0, 0.02), "every int8 value is zero"),
        ("float16", (300, 0, 1e-12), "every float16 value is zero"),
    ],
)
def test_impossible_normal_requests(dtype, args, message):
    with pytest.raises(ValueError, match=message):
        gen_for(dtype).normal(*args)


def test_normal_data_and_the_generator_follow_the_seed():
    def drawn(seed):
        gen = gen_for("float32", seed)
        return [*gen.normal(2), gen.rng.random(), gen.rng.random()]

    assert drawn(0) == drawn(0) and len({*drawn(0), *drawn(1)}) == 8


def test_normal_data_and_the_generator_in_a_case(project):
    run = project.write(
        """
        pytestmark = op_case(dtypes="float16", places="cpu")

        @op_case(lambda x, scale: scale, ref=lambda x, scale: scale, out_dtype="float32")
        def test_own_dtype(op, gen): op.check(gen.normal(5), gen.normal(5, dtype="float32"))

        @op_case(np.sign, ref=np.sign)
        def test_constant(op, gen): op.check(gen.normal(50) * 0)

        @op_case(np.sign, ref=np.sign)
        def test_constant_by_rng(op, gen): op.check(gen.rng.random(50) * 0)
        """
    ).run()
    assert list(run.outcomes.values()) == ["passed", "failed", "failed"], run.text


def test_the_values_are_those_of_every_release():
    gen = Gen(np.dtype("float32"), 7, "test_it.py::test_a")
    assert gen(2).tolist() == [0.8106141686439514, -0.31942808628082275]
    assert gen(3, dtype="int8").tolist() == [15, -34, -10]
