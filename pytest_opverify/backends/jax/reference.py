"""Runs a reference that is written in JAX in float64, one primitive at a time.

A reference names its own dtypes, in casts, accumulators and constants, so float64 inputs are not
enough. We trace it to a jaxpr and evaluate that with every floating value in float64, whatever
dtype the jaxpr gives it. A gradient is traced along with the rest, so it needs nothing of its own.
XLA takes tens of milliseconds to compile a primitive for a shape, so NumPy runs the usual ones.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from pytest_opverify.backends.jax import runtime
from pytest_opverify.core.dtypes import Array, is_inexact, kind_of, real_part, widened
from pytest_opverify.core.errors import ReferenceFault
from pytest_opverify.core.references import Kind, Operation, Rounding
from pytest_opverify.core.trees import leaves, map_leaves

__tracebackhide__ = True

_CALLS = "jit pjit call closed_call core_call remat2 checkpoint"
_RULES = "custom_jvp_call custom_vjp_call custom_vjp_call_jaxpr"
_COPIES = "copy copy_p device_put name optimization_barrier sharding_constraint stop_gradient"
_VIEWS = "broadcast_in_dim convert_element_type reduce_precision reshape squeeze transpose"
_NAMES: dict[str, str] = {
    "call": f"{_CALLS} {_RULES}",
    "copy": _COPIES,
    "move": """abs broadcast_in_dim clamp complex concatenate conj cummax cummin dynamic_slice
        dynamic_update_slice gather imag max min neg pad real reduce_max reduce_min
        reduce_window_max reduce_window_min reshape rev scatter scatter-max scatter-min
        select_and_gather_add select_and_scatter_add select_n slice split squeeze stack tile
        transpose unstack new_ref get swap freeze""",
    "addition": "add add_any sub",
    "arithmetic": "div integer_pow mul sqrt square",
    "jump": """approx_top_k argmax argmin bitcast_convert_type ceil convert_element_type eq eq_to
        floor ge gt is_finite le le_to lt lt_to ne nextafter reduce_precision rem round sign sort
        top_k""",
    "function": """acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erf_inv erfc exp
        expm1 log log1p logistic pow rsqrt sin sinh tan tanh""",
    "sum": "cumprod cumsum reduce_prod reduce_sum reduce_window_sum scatter-add scatter-sub",
    "product": "conv_general_dilated dot_general",
    "elementwise": """bessel_i0e bessel_i1e digamma exp2 igamma igamma_grad_a igammac lgamma
        polygamma regularized_incomplete_beta zeta""",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}

# For real floating operands, where NumPy and XLA agree.
_UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in "abs add cos exp log sin sqrt square tanh".split()},  # noqa: SIM905
    **{"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"neg": np.negative, "max": np.maximum, "min": np.minimum},
    **{"eq": np.equal, "ne": np.not_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"lt": np.less, "le": np.less_equal, "rsqrt": lambda x: 1 / np.sqrt(x)},
}


class _Value(NamedTuple):
    array: Any
    is_data: bool = False
    """It descends from an input that a kernel gets in the case's dtype."""


class _Program(NamedTuple):
    function: Callable[..., Any]
    signature: list[Any]
    jaxpr: Any
    """None if the function cannot be traced."""
    form: Any = None
    """The result, with `_OUTPUT` for its tensors."""


_OUTPUT = np.empty(0)
_latest = _Program(print, [], None)


def run(
    function: Callable[..., Any], arrays: Sequence[Array], rounding: Rounding | None
) -> tuple[Any, bool]:
    global _latest
    floating = [index for index, array in enumerate(arrays) if is_inexact(array.dtype)]
    signature = [(x.shape, x.dtype, is_inexact(x.dtype) or x.tobytes()) for x in arrays]
    program = _latest
    with jax.default_device(jax.local_devices(backend="cpu")[0]), runtime.x64(True):
        # Only a trial reuses a trace, since what a function closes over may change between checks.
        if rounding is None or program[:2] != (function, signature):
            runtime.limit_compiled()
            program = _latest = _Program(function, signature, *_trace(function, arrays))
        if program.jaxpr is None:
            result = function(*map(jax.numpy.array, arrays))
            return map_leaves(result, lambda x: np.array(x) if runtime.is_tensor(x) else x), False
        wide = rounding.wide if rounding else ()
        inputs = [_Value(arrays[index], index not in wide) for index in floating]
        with np.errstate(all="ignore"):
            outputs = iter(_evaluate(program.jaxpr, inputs, rounding))
    return map_leaves(
        program.form, lambda leaf: np.array(next(outputs).array) if leaf is _OUTPUT else leaf
    ), True


def _trace(function: Callable[..., Any], arrays: Sequence[Array]) -> tuple[Any, Any]:
    """The floating arrays are the jaxpr's inputs, and the others are constants."""
    forms = []

    def held(array: Array) -> Any:
        return jax.numpy.array(array.astype(runtime.held_dtype(array.dtype)))

    def flat(folds: bool, *tensors: Any) -> list[Any]:
        supply = iter(tensors)
        with jax.ensure_compile_time_eval() if folds else contextlib.nullcontext():
            result = function(*(next(supply) if is_inexact(x.dtype) else held(x) for x in arrays))
        forms.append(map_leaves(result, lambda x: _OUTPUT if runtime.is_tensor(x) else x))
        return list(filter(runtime.is_tensor, leaves(result)))

    # Code that is written for 32 bits may not trace in 64, as a scan with a float32 carry.
    # Code that reads offsets or masks in Python traces only if constants are computed at once.
    for folds, has_x64 in itertools.product((False, True), (True, False)):
        with contextlib.suppress(Exception), runtime.x64(has_x64):
            shapes = [jax.ShapeDtypeStruct(x.shape, runtime.held_dtype(x.dtype)) for x in arrays]
            jaxpr = jax.make_jaxpr(flat, static_argnums=0)(folds, *filter(_is_floating, shapes))
            if not (has_x64 and any(map(_splits_a_float64, _equations(jaxpr)))):
                return jaxpr, forms[-1]
    return None, None


def _splits_a_float64(eqn: Any) -> bool:
    """Taking the bits of what was meant to be a float32 gives two words, and no error."""
    if eqn.primitive.name != "bitcast_convert_type":
        return False
    source, target = eqn.invars[0].aval, eqn.outvars[0].aval
    return bool(source.dtype == np.float64 and source.shape != target.shape)


def _evaluate(closed: Any, inputs: Sequence[_Value], rounding: Rounding | None) -> list[_Value]:
    jaxpr = getattr(closed, "jaxpr", closed)
    constants = [_Value(_constant(value)) for value in getattr(closed, "consts", ())]
    variables = [*jaxpr.constvars, *jaxpr.invars]
    known: dict[Any, _Value] = dict(zip(variables, [*constants, *inputs], strict=True))

    def read(atom: Any) -> _Value:
        if isinstance(atom, Literal):
            return _Value(_constant(np.asarray(atom.val, atom.aval.dtype)))
        return known[atom]

    for eqn, last_uses in _needed(jaxpr):
        results = _step(eqn, list(map(read, eqn.invars)), rounding)
        known.update(zip(eqn.outvars, results, strict=True))
        for variable in last_uses:
            del known[variable]
    return list(map(read, jaxpr.outvars))


def _needed(jaxpr: Any) -> list[tuple[Any, set[Any]]]:
    """The equations that lead to an output, each with the variables that no later one reads."""
    live = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    steps = []
    for eqn in reversed(jaxpr.eqns):
        if live.intersection(eqn.outvars) or (eqn.effects and "debug" not in eqn.primitive.name):
            last_uses = {atom for atom in eqn.invars if not isinstance(atom, Literal)} - live
            steps.append((eqn, last_uses))
            live |= last_uses
    return steps[::-1]


def _constant(value: Any) -> Any:
    array = _from_jax(value)
    if _is_floating(array) and array.ndim == 0 and _is_narrow(value) and np.isrealobj(array):
        # Tracing has rounded a Python number to its tensor's dtype. A short one can be read back.
        short = float(f"{array:.{jax.numpy.finfo(value.dtype).precision}g}")
        if value.dtype.itemsize > 1 and value.dtype.type(short) == value.dtype.type(array):
            return np.asarray(short)
    return array


def _step(eqn: Any, inputs: list[_Value], rounding: Rounding | None) -> list[_Value]:
    name, params = eqn.primitive.name, eqn.params
    if _ROLES.get(name) == "copy":
        return inputs
    if _ROLES.get(name) == "call":
        return _evaluate(next(_inner(eqn)), inputs, rounding)
    if name == "cond":
        return _evaluate(params["branches"][int(inputs[0].array)], inputs[1:], rounding)
    if name == "while":
        test, body, carry = _split(inputs, params["cond_nconsts"], params["body_nconsts"])
        # Under vmap each row has its own condition, and keeps its carry once that is false.
        while (going := _evaluate(params["cond_jaxpr"], test + carry, rounding)[0].array).any():
            after = _evaluate(params["body_jaxpr"], body + carry, rounding)
            carry = [
                new if going.all() else _Value(np.where(going.T, new[0].T, old[0].T).T, new[1])
                for new, old in zip(after, carry, strict=True)
            ]
        return carry
    if name == "scan":
        return _scan(eqn, inputs, rounding)
    if name == "custom_linear_solve":
        counts = params["const_lengths"]
        *_, constants, _, right_side = _split(inputs, *counts)
        return _evaluate(params["jaxprs"].solve, constants + right_side, rounding)
    is_data = any(value.is_data for value in inputs)
    return [_Value(array, is_data) for array in _compute(eqn, inputs, rounding)]


def _split(values: list[_Value], *counts: int) -> list[list[_Value]]:
    ends = [sum(counts[:index]) for index in range(len(counts) + 1)]
    return [values[start:end] for start, end in zip(ends, [*ends[1:], None], strict=True)]


def _scan(eqn: Any, inputs: list[_Value], rounding: Rounding | None) -> list[_Value]:
    params = eqn.params
    constants, carry, rows = _split(inputs, params["num_consts"], params["num_carry"])
    order = slice(None, None, -1 if params["reverse"] else 1)
    steps = []
    for index in range(params["length"])[order]:
        row = [_Value(value.array[index, ...], value.is_data) for value in rows]
        results = _evaluate(params["jaxpr"], constants + carry + row, rounding)
        carry, outputs = _split(results, len(carry))
        steps.append(outputs)
    if not steps:
        avals = [variable.aval for variable in eqn.outvars[len(carry) :]]
        return carry + [_Value(_from_jax(np.empty(aval.shape, aval.dtype))) for aval in avals]
    for column in zip(*steps[order], strict=True):
        arrays, are_data = zip(*column, strict=True)
        stack = np.stack if isinstance(arrays[0], np.ndarray) else jax.numpy.stack
        carry.append(_Value(stack(arrays), any(are_data)))
    return carry


def _compute(eqn: Any, inputs: list[_Value], rounding: Rounding | None) -> list[Any]:
    name, arrays = eqn.primitive.name, [value.array for value in inputs]
    if (stored := _stored_as(eqn)) is not None:
        values = (arrays[0] if kind_of(stored) == "complex" else arrays[0].real).astype(
            widened(stored), copy=False
        )
        is_narrower = stored != widened(stored) and stored != eqn.invars[0].aval.dtype
        return [rounding.cast(values, stored) if rounding and is_narrower else values]
    floating = [index for index, array in enumerate(arrays) if _is_floating(array)]

    def function(operands: list[Array]) -> list[Any]:
        given = dict(zip(floating, operands, strict=True))
        return _bind(eqn, [given.get(index, array) for index, array in enumerate(arrays)])

    operands = [arrays[index] for index in floating]
    role = "move" if name == "sort" and len(arrays) == 1 else _ROLES.get(name, "opaque")
    if rounding is None or not floating or role == "move":
        return function(operands)
    if role == "addition" and any(not v.array.ndim and not v.is_data for v in inputs):
        role = "arithmetic"
    kind: Kind = "opaque" if role == "elementwise" else role  # type: ignore[assignment]
    terms = 0 if role == "opaque" else _terms(eqn, operands, function)
    is_wide = not any(inputs[index].is_data for index in floating)
    return rounding.apply(Operation(kind, terms, is_wide, name), function, operands)


def _stored_as(eqn: Any) -> Any:
    """The dtype of a cast to 16 bits or more. One to fewer is quantisation, which is meant."""
    name, params = eqn.primitive.name, eqn.params
    if name == "reduce_precision":
        formats = {(5, 10): "float16", (8, 7): "bfloat16", (8, 23): "float32"}
        found = formats.get((params["exponent_bits"], params["mantissa_bits"]))
        return np.dtype(found) if found else None
    if name == "convert_element_type" and _is_floating(eqn.outvars[0].aval):
        return params["new_dtype"] if real_part(params["new_dtype"]).itemsize > 1 else None
    return None


def _terms(eqn: Any, operands: list[Array], function: Callable[..., list[Array]]) -> int:
    name, params, shape = eqn.primitive.name, eqn.params, operands[0].shape
    if name == "dot_general":
        return math.prod(eqn.invars[0].aval.shape[x] for x in params["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        filters = eqn.invars[1].aval.shape
        return math.prod(filters[axis] for axis in params["dimension_numbers"].rhs_spec[1:])
    if name in ("scatter-add", "scatter-sub"):
        counts = function([np.zeros_like(operands[0]), np.ones_like(operands[1])])[0]
        return 1 + int(abs(counts).max(initial=0))
    if name == "reduce_window_sum":
        return int(math.prod(params["window_dimensions"]))
    if _ROLES[name] == "sum":
        return math.prod(shape[x] for x in params.get("axes", [params.get("axis")]))
    return 1


def _bind(eqn: Any, arrays: list[Any]) -> list[Any]:
    """One primitive on float64 arrays."""
    name, params = eqn.primitive.name, dict(eqn.params)
    if name in _UFUNCS and all(array.dtype == np.float64 for array in arrays):
        return [np.asarray(_UFUNCS[name](*arrays))]
    if arrays and isinstance(first := arrays[0], np.ndarray):
        if name == "broadcast_in_dim":
            added = set(range(len(params["shape"]))) - set(params["broadcast_dimensions"])
            return [np.broadcast_to(np.expand_dims(first, tuple(added)), params["shape"])]
        if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
            return [first.reshape(eqn.outvars[0].aval.shape)]
        if name == "transpose":
            return [first.transpose(params["permutation"])]
        if name == "reduce_sum" and _is_floating(first):
            return [np.asarray(first.sum(tuple(params["axes"])))]
    if name.startswith("scatter-"):
        # Its way of combining two values is a jaxpr in the traced dtype, which this makes anew.
        del params["update_jaxpr"], params["update_consts"]
        return [_from_jax(getattr(jax.lax, name.replace("-", "_"))(*arrays, **params))]
    if name in ("bitcast_convert_type", "nextafter"):
        # These mean the bits of the dtype that the reference names.
        arrays = [x.astype(atom.aval.dtype) for x, atom in zip(arrays, eqn.invars, strict=True)]
    elif name != "convert_element_type":
        _require_float64(eqn)
        for key, value in params.items():
            if isinstance(value, np.dtype):
                params[key] = widened(value)
        if _ROLES.get(name) == "product":
            params["precision"] = None  # It may name an algorithm that rounds the operands.
    results = eqn.primitive.bind(*arrays, **params)
    return list(map(_from_jax, results if eqn.primitive.multiple_results else [results]))


def _require_float64(eqn: Any) -> None:
    """For a primitive that runs code of its own, in the dtypes in which it was traced."""
    name = eqn.primitive.name
    if any(_inner(eqn)) or name.endswith(("_call", "callback")):
        steps = [eqn, *(step for jaxpr in _inner(eqn) for step in _equations(jaxpr))]
        for atom in (atom for step in steps for atom in (*step.invars, *step.outvars)):
            if _is_narrow(atom.aval):
                raise ReferenceFault(
                    f"the reference cannot run in float64: its {name} computes in "
                    f"{atom.aval.dtype}. Let that follow the dtype of its inputs, or write it "
                    "with jax.numpy."
                )


def _from_jax(value: Any) -> Any:
    """A NumPy array, in float64 if it is floating. Random keys and references stay JAX's."""
    is_array = hasattr(value, "__array__") and isinstance(value.dtype, np.dtype)
    return np.array(value, widened(value.dtype)) if is_array else value


def _is_floating(value: Any) -> bool:
    return isinstance(dtype := getattr(value, "dtype", None), np.dtype) and is_inexact(dtype)


def _is_narrow(value: Any) -> bool:
    return _is_floating(value) and value.dtype != widened(value.dtype)


def _inner(eqn: Any) -> Iterator[Any]:
    return (leaf for leaf in leaves(eqn.params) if isinstance(leaf, (Jaxpr, ClosedJaxpr)))


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in _inner(eqn):
            yield from _equations(inner)


def backward_steps(forward: Callable[..., list[Any]], inputs: list[Any]) -> set[str]:
    try:
        # A new function, since JAX remembers the trace of one that it has seen.
        return set(_rules(jax.make_jaxpr(lambda *tensors: forward(*tensors))(*inputs)))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return {"*untraced"}


def _rules(closed: Any) -> Iterator[str]:
    for eqn, _ in _needed(getattr(closed, "jaxpr", closed)):
        name = eqn.primitive.name
        if not any(_is_floating(variable.aval) for variable in eqn.outvars):
            continue
        if name in _RULES.split():
            parts = (next(_inner(eqn)).jaxpr, eqn.params.get("jvp_jaxpr_fun"))
            sources = [getattr(getattr(x, "debug_info", x), "func_src_info", "") for x in parts]
            is_jaxs = all(re.search(r"[/\\]jax[/\\]_src[/\\]", source or "") for source in sources)
            yield sources[0].partition(" ")[0] if is_jaxs else f"*{sources[0]}"
        elif _ROLES.get(name) == "call" or name in ("cond", "while", "scan"):
            for inner in _inner(eqn):
                yield from _rules(inner)
        elif name not in f"{_COPIES} {_VIEWS}".split():
            yield name
