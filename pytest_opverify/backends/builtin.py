"""Registers the built-in backends, through the same hook as a vendor's."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_opverify.backends.protocol import Backend

# Release 0.1 left these names to plugins, so a plugin's backend takes the place of ours.
REPLACEABLE = ("torch", "jax", "onnxruntime")


# It puts them first among the answers, however late they are registered.
@pytest.hookimpl(trylast=True)
def pytest_opverify_backends(config: pytest.Config) -> list[Backend]:
    from pytest_opverify.backends.jax import JaxBackend
    from pytest_opverify.backends.numpy import NumpyBackend
    from pytest_opverify.backends.onnxruntime import OnnxRuntimeBackend
    from pytest_opverify.backends.paddle import PaddleBackend
    from pytest_opverify.backends.torch import TorchBackend

    sycl_device = config.getoption("op_sycl_device") or config.getini("op_sycl_device")
    return [
        NumpyBackend(str(sycl_device).strip()),
        PaddleBackend(),
        TorchBackend(),
        JaxBackend(),
        OnnxRuntimeBackend(),
    ]
