"""`assert_close` on real tensors of each framework, on the CPU and on a GPU."""

import shutil

import numpy as np
import pytest

from pytest_opverify import assert_close

DTYPES = ["bool", "int32", "float16", "bfloat16", "float32", "complex64", "float8_e4m3fn"]
needs_gpu = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
VALUES = np.array([[0, 1, 2], [3, 0, 6]], "float32")


def check(tensor, dtype):
    expected = VALUES.astype(dtype)
    assert_close(tensor, expected, atol=0)
    assert_close({"x": [expected]}, {"x": [tensor]}, atol=0)
    with pytest.raises(AssertionError, match="differs in"):
        assert_close(tensor, expected[::-1])
    with pytest.raises(AssertionError, match=f"has dtype {dtype}, expected uint16"):
        assert_close(tensor, VALUES.astype("uint16"))


def torch_on(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this torch build has no CUDA")
    return torch


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("device", DEVICES)
def test_torch(device, dtype):
    torch = torch_on(device)
    check(torch.tensor(VALUES.T.copy(), device=device).to(getattr(torch, dtype)).T, dtype)


def test_torch_tensors_that_numpy_refuses():
    torch = torch_on("cpu")
    check(torch.nn.Parameter(torch.tensor(VALUES)), "float32")
    check(torch.tensor(VALUES).to_sparse(), "float32")
    assert_close(torch.tensor([1.0, 2.0]).max(0), (2, 1))
    assert_close(torch.tensor([1j]).conj(), [-1j])
    assert_close(torch.tensor(2, dtype=torch.bfloat16), 2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("device", DEVICES)
def test_jax(device, dtype):
    jax = pytest.importorskip("jax")
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("this JAX build has no CUDA")
    check(jax.device_put(VALUES.astype(dtype), jax.devices(device)[0]), dtype)


@needs_gpu
@pytest.mark.parametrize("dtype", ["bool", "int32", "float16", "float32", "complex64"])
def test_cupy(dtype):
    check(pytest.importorskip("cupy").asarray(VALUES.astype(dtype)), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_paddle(paddle, dtype):
    tensor = paddle.to_tensor(VALUES, stop_gradient=False).cast(getattr(paddle, dtype))
    check(tensor, dtype)
    check(tensor.get_tensor(), dtype)


def test_paddle_views_and_parameters(paddle):
    check(paddle.to_tensor(np.pad(VALUES.T, 1))[1:-1, 1:-1].T, "float32")
    check(paddle.to_tensor(VALUES).to_sparse_coo(2), "float32")
    assert_close(paddle.nn.LayerNorm(2).weight, np.ones(2, "float32"))
