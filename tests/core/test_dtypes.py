import ml_dtypes
import numpy as np
import pytest

from pytest_opverify.core.dtypes import parse_dtype


@pytest.mark.parametrize(
    ("value", "name"),
    [
        *[(text, "float16") for text in ("fp16", "half", " FLOAT16 ", "torch.float16", "f16")],
        *[(value, "float32") for value in (np.float32, np.dtype(">f4"), "np.float32", "FP32")],
        *[(value, "bfloat16") for value in (ml_dtypes.bfloat16, "bf16", "paddle.bfloat16")],
        (float, "float64"),
        (bool, "bool"),
        (np.longlong, "int64"),
        ("float8_e4m3fn", "float8_e4m3fn"),
    ],
)
def test_spellings(value, name):
    assert parse_dtype(value) == np.dtype(name)


@pytest.mark.parametrize("value", [None, "", "i8", "float", object, np.number, 3.5, np.ones(2)])
def test_nothing_is_guessed(value):
    with pytest.raises(ValueError, match="dtype"):
        parse_dtype(value)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "int64", "complex64", "float8_e5m2"])
@pytest.mark.parametrize("framework", ["paddle", "torch", "jax.numpy"])
def test_a_frameworks_own_dtype(framework, name):
    assert parse_dtype(getattr(pytest.importorskip(framework), name)) == np.dtype(name)


def test_paddles_old_dtype_enum(paddle):
    kinds = paddle.base.core.VarDesc.VarType
    assert [parse_dtype(k).name for k in (kinds.FP16, kinds.BF16)] == ["float16", "bfloat16"]
