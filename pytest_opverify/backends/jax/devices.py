"""JAX's devices."""

from __future__ import annotations

from typing import Any

import jax
import jax.extend.backend

from pytest_opverify.backends.devices import check_index
from pytest_opverify.core.errors import PlaceUnavailable

# The platforms that JAX's plugins register for a kind of place. Any other is a kind of its own.
_KINDS = {"cuda": "gpu", "rocm": "gpu", "sycl": "xpu", "oneapi": "xpu"}


def platforms() -> dict[str, str]:
    """From kind to platform. The first call starts every driver."""
    names = sorted(jax.extend.backend.backends())
    return {_KINDS.get(name, name.lower()): name for name in names}


def of_kind(kind: str) -> list[Any]:
    present = platforms()
    if kind in present:
        return list(jax.local_devices(backend=present[kind]))
    for name in (kind, *(name for name, its in _KINDS.items() if its == kind)):
        try:
            jax.local_devices(backend=name)
        except RuntimeError as error:
            # Every installation tries for a TPU, and fails to find its library.
            if "failed to initialize" in str(error) and "libtpu.so" not in str(error):
                raise PlaceUnavailable(f"JAX cannot start its {kind} driver: {error}") from None
    raise PlaceUnavailable(f"this JAX installation has no {kind.upper()} support")


def find_device(kind: str, index: int) -> Any:
    devices = of_kind(kind)
    check_index("JAX", kind, index, len(devices))
    return devices[index]
