"""Runs functions on JAX arrays, eagerly or under `jax.jit`."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.experimental
import numpy as np

from pytest_opverify.backends.lookup import find_function, function_names
from pytest_opverify.core.dtypes import Array, plain_copy
from pytest_opverify.core.evidence import NOT_COMPILED
from pytest_opverify.core.place import Place
from pytest_opverify.core.trees import leaves, map_leaves

__tracebackhide__ = True

_API = [
    importlib.import_module(f"jax.{name}")
    for name in ("numpy", "nn", "numpy.linalg", "numpy.fft", "scipy.special", "lax")
]
_INPUT = object()
_enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64


def find_operator(name: str) -> Callable[..., Any] | None:
    if name.startswith("jax."):
        return find_function([jax], name.removeprefix("jax."))
    # `jax` itself serves only for a path, as in "lax.add": `jit` and `grad` are no operators.
    return find_function([*_API, jax] if "." in name else _API, name.removeprefix("jnp."))


def operator_names() -> Iterator[str]:
    return function_names(_API)


@contextlib.contextmanager
def activate(place: Place) -> Iterator[None]:
    # Read outside the contexts below, which would show through.
    before = dict(jax.config.values)
    try:
        # Without x64, JAX turns float64 and int64 into their 32-bit kin and says nothing.
        with (
            _enable_x64(True),
            jax.default_device(place.native),
            jax.default_matmul_precision("tensorfloat32" if place.allow_tf32 else "highest"),
        ):
            yield
    finally:
        for name, value in jax.config.values.items():
            if name in before and value != before[name]:
                jax.config.update(name, before[name])


def is_tensor(value: object) -> bool:
    return isinstance(value, jax.Array)


def to_tensor(array: Array, place: Place) -> Any:
    # On the CPU, JAX may keep the memory that it is given.
    copy = plain_copy(array)
    with _enable_x64(True):
        return jax.device_put(copy, place.native)


def to_numpy(tensor: Any, place: Place) -> Array:
    if tensor.devices() != {place.native}:
        place._report_stray(", ".join(sorted(map(str, tensor.devices()))))
    return np.array(tensor.block_until_ready())


def compiled(function: Callable[..., Any], place: Place) -> Callable[..., Any]:
    """`function` as one program. Arrays are its inputs, and all other arguments are static."""
    programs: dict[str, Any] = {}

    def run(*args: Any, **kwargs: Any) -> Any:
        static = map_leaves((args, kwargs), lambda leaf: _INPUT if is_tensor(leaf) else leaf)

        def traced(*inputs: Any) -> Any:
            supply = iter(inputs)
            its_args, its_kwargs = map_leaves(static, lambda x: next(supply) if x is _INPUT else x)
            return function(*its_args, **its_kwargs)

        program = programs.setdefault(repr(static), jax.jit(traced))
        with jax.disable_jit(False):
            result = program(*filter(is_tensor, leaves((args, kwargs))))
        place._evidence.doubts.discard(NOT_COMPILED)
        return result

    return run


def differentiate(
    forward: Callable[..., list[Any]], inputs: list[Any], incoming: list[Any]
) -> list[Any]:
    return list(jax.vjp(forward, *inputs)[1](incoming))
