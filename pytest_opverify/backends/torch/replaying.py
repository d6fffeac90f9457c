"""Turns a recorded call of torch's dispatcher into one that any device can make."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pytest_opverify.backends.torch import devices, reference
from pytest_opverify.backends.torch.calls import find_operator
from pytest_opverify.core.arrays import rounded
from pytest_opverify.core.backend import Place
from pytest_opverify.core.dtypes import is_half, is_inexact, parse_dtype, widened
from pytest_opverify.core.errors import Unsupported
from pytest_opverify.core.recording import Recipe, Word
from pytest_opverify.core.trees import leaves, map_leaves

Named = dict[str, Any]

_WORDS = {
    str(word): word
    for word in (
        *(torch.strided, torch.contiguous_format, torch.preserve_format),
        *(torch.channels_last, torch.channels_last_3d),
    )
}
_OUTSIDE = re.compile(r"aten::(from_file|save|_print)\b|\w*(c10d|symm_mem|dtensor)\w*::")
# Of another library's operator we know only the schema. Without text or an object, it can be told
# of no file and no peer.
_PLAIN_TYPE = re.compile(r"((Optional|List)\[)*(Tensor|int|float|bool|number|complex|Device)\]*")
# Their other results are scratch space, whose contents each device chooses.
_FIRST_ONLY = re.compile(r"aten::(log_sigmoid_forward|_embedding_bag\w*|_ctc_loss|nll_loss\w*)\b")
_OF_DTYPE = re.compile(r"aten::(view(_copy)?\.dtype|nextafter_?|random_|hash_tensor)\b")


def rebuild(name: str, args: tuple[Any, ...], attrs: Named, place: Place) -> Recipe:
    op = _operator(name)
    args, attrs = map_leaves((args, attrs), _native)
    # Pinned memory is the host's, and the other is the default.
    attrs = {k: v for k, v in attrs.items() if k != "pin_memory" and v is not torch.strided}
    names = [argument.name for argument in op._schema.arguments]
    named = {a.name: a.default_value for a in op._schema.arguments if a.has_default_value()}
    named |= dict(zip(names, args, strict=False)) | attrs
    if named.get("half_to_float"):  # Only a GPU fuses this cast.
        function = torch.log_softmax if "log" in name else torch.softmax
        return Recipe(function, args[:2], {"dtype": np.dtype("float32")})
    for pattern, portable in _PORTABLE.items():
        if re.match(f"aten::{pattern}", name):
            try:
                return portable(named, "backward" in name)
            except (KeyError, AttributeError):
                raise Unsupported(f"its arguments are not those of {name}") from None
    if saved := _saved_by_forward(op, named, place):
        args = tuple(saved.get(key, value) for key, value in zip(names, args, strict=False))
    is_eval = "batch_norm" in name and not named.get("training", "no_" not in name)
    outputs = [0] if is_eval or _FIRST_ONLY.match(name) else None
    if isinstance(mask := named.get("output_mask"), list):
        outputs = [index for index, is_wanted in enumerate(mask) if is_wanted]
    return Recipe(op, args, attrs, outputs, is_of_dtype=bool(_OF_DTYPE.match(name)))


def _operator(name: str) -> Any:
    if name not in torch._C._dispatch_get_all_op_names():
        hint = "" if name.startswith("aten::") else " Import its library in a conftest.py."
        raise Unsupported(f"torch {torch.__version__} has no operator {name}.{hint}".rstrip("."))
    op: Any = find_operator(name if "." in name else f"{name}.default")
    types = (str(argument.type) for argument in op._schema.arguments)
    if _OUTSIDE.match(name) or not (
        op.namespace == "aten" or all(map(_PLAIN_TYPE.fullmatch, types))
    ):
        raise Unsupported(f"{name} may reach a file or another process")
    return op


def _native(leaf: Any) -> Any:
    if isinstance(leaf, Word) and leaf.text not in _WORDS:
        raise Unsupported(f"it needs {leaf.text[:60]}")
    return _WORDS[leaf.text] if isinstance(leaf, Word) else leaf


def _saved_by_forward(op: Any, named: Named, place: Place) -> Named:
    """What a backward takes from its forward, such as a mean or indices, for these very inputs.

    A device may compute them anew or rely on them, so values that merely fit would fail it.
    """
    base, is_backward, _ = op._opname.partition("_backward")
    packet: Any = find_operator(f"aten::{base}_forward") or find_operator(f"aten::{base}")
    forward = getattr(packet, "default", None)
    if not (is_backward and op.namespace == "aten" and forward):
        return {}
    usual: Named = {"eps": 1e-5, "momentum": 0.1, "bias": None, "training": named.get("train")}
    given, wanted = usual | named, forward._schema.arguments
    tensors = [key for key, value in named.items() if isinstance(value, np.ndarray)]
    saved = [k for k in tensors if not k.startswith("grad") and k not in [a.name for a in wanted]]
    if not 0 < len(saved) <= len(forward._schema.returns) or not all(
        a.name in given or a.has_default_value() for a in wanted
    ):
        return {}
    given = {a.name: given[a.name] for a in wanted if a.name in given}
    keys = [key for key, value in given.items() if isinstance(value, np.ndarray)]
    arrays = [given[key] for key in keys]

    def run(*tensors: Any) -> Any:
        return leaves(forward(**given | dict(zip(keys, tensors, strict=True))))[-len(saved) :]

    try:
        wide = [np.array(array, widened(array.dtype), order="C") for array in arrays]
        results, dtypes = reference.run(run, wide, None)[0], [named[key].dtype for key in saved]
    except Exception:  # The backward itself may still take them.
        return {}
    if any(is_half(array.dtype) for array in arrays):
        # Some devices keep the statistics of half types in float32, and some do not.
        with contextlib.suppress(Exception):
            own = run(*(devices.from_array(array).to(place.native) for array in arrays))
            dtypes = [parse_dtype(tensor.dtype) for tensor in own]
    return {
        key: rounded(np.array(array, order="C"), dtype)
        for key, array, dtype in zip(saved, results, dtypes, strict=True)
        if array.shape == named[key].shape and is_inexact(array.dtype) == is_inexact(dtype)
    }


# torch picks these kernels by the device that was recorded on. The model called what they return.


def _attention(given: Named, is_backward: bool) -> Recipe:
    query, key, value = (given[name] for name in ("query", "key", "value"))
    attrs = {name: given[name] for name in ("dropout_p", "is_causal", "scale")}
    attrs["attn_mask"] = given.get("attn_mask", given.get("attn_bias"))
    attrs["enable_gqa"] = query.shape[-3:-2] != key.shape[-3:-2]
    function = torch.nn.functional.scaled_dot_product_attention
    return Recipe(function, (query, key, value), attrs, gradients=(0, 1, 2) * is_backward)


def _batch_norm(given: Named, is_backward: bool) -> Recipe:
    names = ("input", "running_mean", "running_var", "weight", "bias")
    attrs = {"training": given.get("training", True), "eps": given["epsilon"]}
    attrs["momentum"] = given.get("exponential_average_factor", 0.1)
    function, args = torch.nn.functional.batch_norm, tuple(map(given.get, names))
    return Recipe(function, args, attrs, gradients=(0, 3) * is_backward)


def _lstm(given: Named, is_backward: bool) -> Recipe:
    weights = [value for name, value in given.items() if name.startswith("weight")]
    state = [
        given[name].reshape(1, *given[name].shape[-2:])
        for name in ("hx_", "cx_tmp" if is_backward else "cx_")
    ]
    has_biases = given["has_biases"]
    args = (given["input"], state, weights[: 4 if has_biases else 2], has_biases)
    rest = (1, 0.0, True, False, False)  # One layer, in one direction.
    return Recipe(torch.lstm, (*args, *rest), {}, gradients=(0, 1, 2) * is_backward)


def _packing(given: Named, is_backward: bool) -> Recipe:
    """Its lengths, and its second result, are on the CPU for every device."""
    lengths = sorted(given["lengths"].tolist(), reverse=True)

    def pack(padded: Any, batch_first: bool) -> Any:
        return torch.nn.utils.rnn.pack_padded_sequence(padded, lengths, batch_first).data

    return Recipe(pack, (given["input"], given["batch_first"]), {})


_PORTABLE: dict[str, Callable[[Named, bool], Recipe]] = {
    "_scaled_dot_product_(flash|efficient|cudnn|fused)_attention": _attention,
    "(cudnn|miopen)_batch_norm": _batch_norm,
    "mkldnn_rnn_layer": _lstm,
    "_pack_padded_sequence$": _packing,
}
