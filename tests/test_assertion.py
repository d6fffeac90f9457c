import collections
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from pytest_opverify import assert_close
from pytest_opverify.core.dtypes import _BY_NAME, kind_of

NUMERIC = [*_BY_NAME.values(), np.dtype("longdouble"), np.dtype("clongdouble")]
FLOATING = [dtype for dtype in NUMERIC if kind_of(dtype) == "floating"]
nan, inf = np.nan, np.inf


def failure(actual, expected, **bounds):
    with pytest.raises(AssertionError) as error:
        assert_close(actual, expected, **bounds)
    return "\n".join(" ".join(line.split()) for line in str(error.value).splitlines())


@pytest.mark.parametrize("dtype", NUMERIC, ids=str)
def test_every_numeric_dtype(dtype):
    right = np.array([1, 1, 1]).astype(dtype)
    wrong = np.array([1, 4, 1] if "e8m0" in dtype.name else [1, 0, 1]).astype(dtype)
    assert_close(right, right.copy())
    assert_close(right[:0], wrong[:0])
    assert "differs in 1 of 3 elements" in failure(wrong, right)
    assert "(1,)" in failure(wrong, right)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (np.array(["a", "b"]), np.array(["a", "bc"])),
        (np.array([b"a", b"b"]), np.array([b"a", b"c"])),
        (np.array(["NaT", "2020"], "M8[D]"), np.array(["NaT", "NaT"], "M8[D]")),
        (np.array(["NaT", 1], "m8[s]"), np.array(["NaT", 2], "m8[s]")),
        (np.array([nan, None]), np.array([nan, 0], object)),
        (np.array([b"ab", b"cd"], "V2"), np.array([b"ab", b"ce"], "V2")),
        (np.array([(nan, 1), (2, 3)], "f4,i4"), np.array([(nan, 1), (2, 4)], "f4,i4")),
    ],
    ids=lambda array: str(array.dtype),
)
def test_every_other_dtype(right, wrong):
    assert_close(right, right.copy())
    assert "differs in 1 of 2 elements" in failure(wrong, right)


def test_byte_order_is_no_difference():
    assert_close(np.ones(2, ">f4"), np.ones(2, "<f4"))


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (np.ones(3), np.ones(1), "output has shape (3,), expected (1,)"),
        (np.ones(3), 1.0, "has shape (3,), expected ()"),
        (np.ones(()), np.ones(1), "has shape (), expected (1,)"),
        (np.ones((0, 1)), np.ones(0), "has shape (0, 1), expected (0,)"),
        (np.ones((0, 1)), [], "has shape (0, 1), expected (0,)"),
        (np.ones(0, "f4"), np.ones(0), "has dtype float32, expected float64"),
        (np.ones(1, "f4"), np.ones(2), "expected (2,); it has dtype float32"),
        (np.ones(1, "u2"), np.ones(1, "bfloat16"), "has dtype uint16, expected bfloat16"),
        (np.ones(1, "i4"), [1.0], "has dtype int32, expected float64"),
        (np.ones(1, bool), [1], "has dtype bool, expected int64"),
        (np.ones(1), [True], "has dtype float64, expected bool"),
        (np.ones(1), [1 + 0j], "has dtype float64, expected complex128"),
        (np.int8(1), 257, "has dtype int8, expected int64"),
        (np.ones((2, 1)), [np.ones(1)] * 2, "is one array of shape (2, 1), expected a list of"),
        ([np.ones(1)], np.ones(1), "is a list of length 1, expected one array"),
        (np.ones(2), [[1], [1, 2]], "expected a list of length 2"),
        ([1, 2], [1], "has 2 items, expected 1"),
        ({"a": 1}, {"b": 1}, "has the keys ['a'], expected ['b']"),
        ({"a": 1}, [1], "is a dict of length 1"),
        (None, np.ones(1), "is None"),
        (None, None, "nothing was compared"),
        ({"a": [1, np.ones(2)]}, {"a": (1, np.ones(3))}, "output['a'][1] has shape"),
    ],
)
def test_form_comes_first_and_nothing_broadcasts(actual, expected, message):
    assert message in failure(actual, expected)


def test_python_numbers_take_the_other_sides_dtype():
    assert_close(np.float16([[0.1, 2]]), [[0.1, 2]])
    assert_close([3, 4], np.uint8([3, 4]))
    assert_close(np.uint64(2**64 - 1), 2**64 - 1)
    assert_close(np.complex64(1j), 1j)
    assert_close(np.ones(0, "int8"), [])
    assert_close((None, 1.0), [None, 1])
    assert_close(np.arange(3), range(3))


def test_named_outputs():
    actual = collections.namedtuple("Outputs", "values indices")(np.ones(1), np.int8(3))
    assert_close(actual, {"indices": 3, "values": [1.0]})
    assert failure(actual, ([1.0], 4)).startswith("output.indices differs")


def test_what_cannot_be_compared_is_refused():
    with pytest.raises(TypeError, match="cannot compare a generator"):
        assert_close((x for x in [1]), [1])


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_integers_are_exact_whatever_the_tolerance(dtype):
    message = failure(np.array([2**62 + 1], dtype), np.array([2**62], dtype), rtol=0.5, atol=9)
    assert message.endswith(f"(0,) {2**62 + 1} {2**62} 1")
    assert "compared exactly" in failure(np.array([True]), np.array([False]), atol=1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64", "complex64"])
def test_nan_and_infinity_match_by_position(dtype):
    values = [nan, inf, -inf, 1]
    for i, a in enumerate(values):
        for j, e in enumerate(values):
            pair = np.array([a, 1]).astype(dtype), np.array([e, 1]).astype(dtype)
            if i == j:
                assert_close(*pair)
            else:
                assert "1 of 2" in failure(*pair, rtol=1e300, atol=1e300)


def test_each_part_of_a_complex_number_counts():
    assert_close(np.complex64(complex(nan, 1)), np.complex64(complex(nan, 1 + 1e-7)))
    for actual, expected in [
        (complex(nan, 1), complex(1, nan)),
        (complex(nan, 1), complex(nan, 2)),
        (complex(inf, 1), complex(inf, -1)),
        (1 + 1j, 1 - 1j),
        (complex(1.7e308, 1.7e308), complex(1.7e308, 1.6e308)),
    ]:
        assert "1 of 1" in failure(np.complex128(actual), np.complex128(expected))


def test_an_error_that_overflows_is_still_an_error():
    assert "1 of 1" in failure(np.float64(1.7e308), np.float64(-1.7e308))


@pytest.mark.parametrize(
    ("dtype", "passes", "fails"),
    [
        ("bfloat16", 2**-5, 2**-4),
        ("float16", 2**-8, 2**-7),
        ("float32", 5e-6, 5e-5),
        ("complex64", 5e-6, 5e-5),
        ("float64", 1e-11, 1e-8),
        ("float8_e4m3fn", 0, 2**-3),
    ],
)
def test_default_tolerances(dtype, passes, fails):
    expected = np.array([64.0])
    assert_close((expected * (1 + passes)).astype(dtype), expected.astype(dtype))
    failure((expected * (1 + fails)).astype(dtype), expected.astype(dtype))


def test_a_stated_bound_is_obeyed_exactly():
    assert_close(1.5, 1.0, atol=0.5)
    assert_close(1.5, 1.0, rtol=0.5)
    assert_close(-0.0, 0.0, rtol=0)
    assert "rtol=0, atol=0.5" in failure(np.nextafter(1.5, 2), 1.0, atol=0.5)
    assert "rtol=0.4, atol=0" in failure(1.5, 1.0, rtol=0.4)
    failure(1e-300, 0.0, rtol=0.5)


@pytest.mark.parametrize("bound", [-1, nan, inf, "1", True])
def test_a_senseless_bound_is_refused(bound):
    with pytest.raises(ValueError, match="rtol"):
        assert_close(1.0, 1.0, rtol=bound)


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_neighbours_are_one_ulp_apart(dtype):
    info = np.finfo(dtype) if dtype == np.longdouble else ml_dtypes.finfo(dtype)
    starts = [2] if "e8m0" in dtype.name else [0, 2]
    for start in starts:
        value = np.array([start]).astype(dtype)
        assert failure(np.nextafter(value, np.array(info.max)), value, atol=0).endswith(" 1")


def test_the_worst_elements_are_found_anywhere_in_a_large_strided_array():
    expected = np.ones((400, 300), "float32").T
    actual = expected + np.float32(0.001)
    actual[299, 399], actual[0, 5], actual[150, 0] = 3, 2, nan
    assert failure(actual, expected).splitlines()[:5] == [
        "output differs in 120000 of 120000 elements (100%; rtol=1e-05, atol=1e-05)",
        "index actual expected ulp",
        "(150, 0) nan 1.0 -",
        "(299, 399) 3.0 1.0 16777216",
        "(0, 5) 2.0 1.0 8388608",
    ]


def test_every_wrong_output_is_reported():
    message = failure(list(range(8)), [0] * 8)
    assert "output[1] differs" in message and "output[5] differs" in message
    assert message.endswith("and 2 more outputs differ")


@given(st.data(), st.floats(0, 2), st.floats(0, 2))
def test_agrees_with_numpys_isclose(data, rtol, atol):
    values = st.one_of(st.floats(-2, 2, width=32), st.floats(width=32))
    actual, expected = (data.draw(hnp.arrays("float32", 4, elements=values)) for _ in "ae")
    with np.errstate(all="ignore"):
        close = np.isclose(actual.astype(float), expected.astype(float), rtol, atol, equal_nan=True)
    if close.all():
        assert_close(actual, expected, rtol=rtol, atol=atol)
    else:
        assert f"in {(~close).sum()} of 4" in failure(actual, expected, rtol=rtol, atol=atol)


def by_definition(actual, expected, rtol, atol):
    with np.errstate(all="ignore"):
        a, e = actual.astype(float), expected.astype(float)
        near = (abs(a - e) <= atol + rtol * abs(e)) & np.isfinite(a - e)
    return near | (a == e) | (np.isnan(a) & np.isnan(e))


BOUNDS = [(1e-5, 1e-5), (2**-8, 1e-5), (2**-5, 1e-5), (0.3, 0), (0, 1e-3), (1e-3, 1e-44), (2, 1e35)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize(("rtol", "atol"), BOUNDS)
def test_large_arrays_are_held_to_the_very_same_rule(dtype, rtol, atol):
    """With any bits for the expected values, and the actual ones on both sides of the bound."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(0)
    bits = np.dtype(f"u{dtype.itemsize}")
    with np.errstate(all="ignore"):
        expected = rng.integers(0, np.iinfo(bits).max, 150_000, bits, endpoint=True).view(dtype)
        expected[:100_000][~np.isfinite(expected[:100_000])] = 1
        wide = expected.astype(float)
        edge = (wide + rng.choice([-1, 1], wide.size) * (atol + rtol * abs(wide))).astype(dtype)
        edge = (edge.view(bits) + rng.integers(-2, 3, wide.size).astype(bits)).view(dtype)
        edge[:100_000][~np.isfinite(edge[:100_000])] = 1
    for density in (0.01, 1):
        actual = np.where(rng.random(wide.size) < density, edge, expected)
        agrees = by_definition(actual, expected, rtol, atol)
        message = failure(actual, expected, rtol=rtol, atol=atol)
        assert f"differs in {(~agrees).sum()} of 150000" in message
        assert_close(actual[agrees], expected[agrees], rtol=rtol, atol=atol)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("bits", [(0xFFFF, 0), (0x7FFF, 0x8000), (0x8000, 0x7FFF), "largest"])
def test_neighbouring_bits_are_not_always_neighbouring_values(dtype, bits):
    expected = np.ones(70_000, dtype)
    actual = (expected.view("u2") + 2).view(dtype)
    infinity = int(np.array(inf, dtype).view("u2"))
    actual.view("u2")[-1], expected.view("u2")[-1] = (
        (infinity, infinity - 1) if bits == "largest" else bits
    )
    assert "differs in 1 of 70000" in failure(actual, expected)


@pytest.mark.parametrize(
    "lay_out",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
        lambda x: x[::-1, :, ::-1].copy()[::-1, :, ::-1],
        lambda x: x.transpose(1, 0, 2).copy().transpose(1, 0, 2),
    ],
    ids=["transposed", "sliced", "reversed", "partly transposed"],
)
@pytest.mark.parametrize("shape", [(3, 2, 40_000), (50, 40, 30)])
def test_the_layout_changes_no_message(lay_out, shape):
    expected = np.random.default_rng(0).random(shape, "float32")
    actual = expected.copy()
    actual.flat[::7001] += 1
    assert_close(lay_out(expected), lay_out(expected))
    assert failure(lay_out(actual), lay_out(expected)) == failure(actual, expected)
    assert failure(lay_out(actual), expected) == failure(actual, expected)


@pytest.mark.parametrize("form", ["plain", "transposed", "failing", "torch"])
def test_no_temporary_is_as_large_as_the_arrays(form, request):
    expected = np.ones((2000, 1000), "float32")
    pair = [expected + np.float32(1 if form == "failing" else 1e-6), expected]
    if form == "transposed":
        pair = [array.T for array in pair]
    if form == "torch":
        pair = list(map(request.getfixturevalue("torch").from_numpy, pair))
    tracemalloc.start()
    try:
        (failure if form == "failing" else assert_close)(*pair)
        assert tracemalloc.get_traced_memory()[1] < expected.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "complex64"])
@pytest.mark.parametrize("size", [1, 1e-3, 1e-6, 1e-12, 1e-30])
def test_the_fixed_tolerance_follows_each_outputs_size(dtype, size):
    expected = np.linspace(-size, size, 101)
    residue = np.where(abs(expected) < size / 100, size * 1e-13, 0)
    ones, near, wrong = (x.astype(dtype) for x in (np.ones(3), expected + residue, 0.6 * expected))
    assert_close([ones, near], [ones, expected.astype(dtype)])
    with pytest.raises(AssertionError, match=r"output\[1\] differs"):
        assert_close([ones, wrong], [ones, expected.astype(dtype)])


def test_residue_where_only_zeros_are_expected_passes():
    assert_close(np.float32([1e-7, -3e-6]), np.zeros(2, "float32"))
    with pytest.raises(AssertionError):
        assert_close(np.float32([1e-4, 0]), np.zeros(2, "float32"))


def test_a_sum_that_lands_near_zero_by_chance_passes():
    terms = np.random.default_rng(0).uniform(-1, 1, (5000, 30)).astype("float32")
    for row in terms:
        assert_close(row.cumsum()[-1], np.float32(row.sum(dtype=float)))
