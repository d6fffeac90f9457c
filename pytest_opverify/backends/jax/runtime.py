"""JAX's devices and arrays, and how a function runs on them, eagerly or under `jax.jit`."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.experimental
import jax.extend.backend
import jax.monitoring
import numpy as np

from pytest_opverify.backends.host import NOT_COMPILED, check_index
from pytest_opverify.backends.lookup import find_function, function_names
from pytest_opverify.core.arrays import plain_copy
from pytest_opverify.core.backend import Place
from pytest_opverify.core.dtypes import Array, DType
from pytest_opverify.core.errors import Mendable, PlaceUnavailable
from pytest_opverify.core.trees import leaves, map_leaves

__tracebackhide__ = True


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


_API = [
    importlib.import_module(f"jax.{name}")
    for name in ("numpy", "nn", "numpy.linalg", "numpy.fft", "scipy.special", "lax")
]
# An array, so that a dataclass which holds it is still seen into.
_INPUT = np.empty(0)
_WIDE = ("float64", "complex128", "int64", "uint64")
_AS_ONE_PROGRAM = ContextVar("opverify_jax_donates", default=False)
x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64


def find_operator(name: str) -> Callable[..., Any] | None:
    if name.startswith("jax."):
        return find_function([jax], name.removeprefix("jax."))
    # `jax` itself serves only for a path, as in "lax.add": `jit` and `grad` are no operators.
    return find_function([*_API, jax] if "." in name else _API, name.removeprefix("jnp."))


def operator_names() -> Iterator[str]:
    return function_names(_API)


# JAX keeps what it has compiled for each shape, at about a megabyte for the smallest program.
_MOST_COMPILED = 300
_compiled = 0


def _count_compiled(event: str, *args: Any, **kwargs: Any) -> None:
    global _compiled
    _compiled += event.endswith("/backend_compile_duration")


jax.monitoring.register_event_duration_secs_listener(_count_compiled)


def limit_compiled() -> None:
    """Not after each case, since the next one mostly needs the same programs."""
    global _compiled
    if _compiled > _MOST_COMPILED:
        _compiled = 0
        jax.clear_caches()


@contextlib.contextmanager
def activate(place: Place) -> Iterator[None]:
    precision = "tensorfloat32" if place.allow_tf32 else "highest"
    settings = {"default_device": place.native, "default_matmul_precision": precision}
    # With x64, JAX traces another program than the project's. Without it, there is no float64.
    dtype = place.case_dtype
    if dtype is not None and dtype.name in _WIDE:
        settings["enable_x64"] = True
    with contextlib.ExitStack() as undo:
        if not place.is_inside_check:
            undo.callback(limit_compiled)
            # JAX's contexts hold for one thread, and the test may start others.
            undo.callback(_restore, dict(jax.config.values))
            for name, value in settings.items():
                jax.config.update(f"jax_{name}", value)
        for name, value in settings.items():
            undo.enter_context((x64 if name == "enable_x64" else getattr(jax, name))(value))
        yield


def _restore(before: dict[str, Any]) -> None:
    for name, value in jax.config.values.items():
        if name in before and value != before[name]:
            jax.config.update(name, before[name])


def held_dtype(dtype: DType) -> DType:
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype)) if dtype.name in _WIDE else dtype


@functools.cache
def flushes(device: Any) -> bool:
    """By trial: on a GPU it depends on the flag `xla_gpu_ftz`."""
    subnormal = jax.device_put(np.array([1e-40], "float32"), device)
    return not np.array(subnormal + subnormal).any()


def is_tensor(value: object) -> bool:
    return isinstance(value, jax.Array)


def to_tensor(array: Array, place: Place) -> Any:
    # On the CPU, JAX may keep the memory that it is given.
    copy = plain_copy(array)
    if copy.dtype.kind in "iu" and (copy.astype(held_dtype(copy.dtype)) != copy).any():
        raise Mendable(
            f"JAX would cut these {copy.dtype} values to 32 bits. Turn jax_enable_x64 on for the "
            f"project, or run the case in {copy.dtype}"
        )
    return jax.device_put(copy, place.native)


def to_numpy(tensor: Any, place: Place) -> Array:
    if tensor.devices() != {place.native}:
        place.report_stray(", ".join(sorted(map(str, tensor.devices()))))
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

        # The leaves too, since a dataclass may leave fields out of its repr.
        program = programs.setdefault(repr((static, leaves(static))), jax.jit(traced))
        with jax.disable_jit(False):
            result = program(*filter(is_tensor, leaves((args, kwargs))))
        place.remove_doubt(NOT_COMPILED)
        return result

    return run


class _Donated(Exception):
    """The forward has given away a buffer that the backward needs."""


def differentiate(
    forward: Callable[..., list[Any]], inputs: list[Any], incoming: list[Any]
) -> list[Any]:
    try:
        outputs, backward = jax.vjp(jax.jit(forward) if _AS_ONE_PROGRAM.get() else forward, *inputs)
        # A reference may end in a cast, and its incoming gradients are float64 all the same.
        return list(backward([x.astype(y.dtype) for x, y in zip(incoming, outputs, strict=True)]))
    except (RuntimeError, ValueError) as error:
        if "deleted" not in str(error) or _AS_ONE_PROGRAM.get():
            raise
        raise _Donated from error


def carries_gradient(output: Any) -> bool:
    """`stop_gradient` hands back a plain array. A custom rule gives a tracer, whatever it does."""
    return isinstance(output, jax.core.Tracer)


def despite_donation(attempt: Callable[[], Any]) -> Any:
    """JAX differentiates a function that donates its input only inside a `jit`, as in training."""
    with contextlib.suppress(_Donated):
        return attempt()
    token = _AS_ONE_PROGRAM.set(True)
    try:
        return attempt()
    finally:
        _AS_ONE_PROGRAM.reset(token)
