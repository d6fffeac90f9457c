"""torch's own sample inputs, from the `op_db` of the installed release."""

from __future__ import annotations

import functools
import random
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pytest_opverify.backends.torch import devices
from pytest_opverify.backends.torch.calls import find_operator
from pytest_opverify.core.arrays import strided
from pytest_opverify.core.backend import Place
from pytest_opverify.core.dtypes import DType, parse_dtype
from pytest_opverify.core.errors import Unsupported, UsageError, describe
from pytest_opverify.core.recording import Recipe
from pytest_opverify.core.trees import leaves, map_leaves
from pytest_opverify.replay.calls import Call

# They read memory that is no argument, or take their meaning from the dtype.
_OF_STORAGE = ("as_strided", "resize_", "resize_as_")
_OF_DTYPE = ("nextafter", "hash_tensor", "linalg.pinv.singular")


def read_calls() -> list[tuple[Call, list[DType]]]:
    """A call for each operator, with the dtypes in which the CPU has it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from torch.testing._internal.common_methods_invocations import op_db
    except ImportError as error:
        raise UsageError(
            f"torch's samples cannot be imported ({error}). "
            'Run: pip install "pytest-opverify[replay]"'
        ) from None
    return [
        (
            Call("torch", info.full_name, samples=functools.partial(_recipes, info)),
            [parse_dtype(d) for d in info.supported_dtypes("cpu") if d != torch.complex32],
        )
        for info in op_db
    ]


def _recipes(info: Any, dtype: DType, place: Place, seed: int) -> Iterator[Recipe]:
    def converted(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            array, layout = devices.to_array(leaf), devices.strides_of(leaf)
            is_view = layout and array.size and not info.name.startswith(_OF_STORAGE)
            return strided(array, *layout) if layout and is_view else array
        is_device = isinstance(leaf, torch.device) or (isinstance(leaf, str) and leaf == "cpu")
        return (
            place.native if is_device else leaf.tolist() if isinstance(leaf, np.ndarray) else leaf
        )

    function = info.op
    if "wrapper_set_seed" in getattr(getattr(function, "__code__", None), "co_names", ()):
        # With one seed for each call, a random operator would pass for a plain one.
        own = None if "in_place" in info.full_name else find_operator(f"torch.{info.name}")
        function = own or info.inplace_variant or function
    for set_seed in (torch.default_generator.manual_seed, np.random.seed, random.seed):
        set_seed(zlib.crc32(f"{info.full_name} {seed}".encode()))
    try:
        with place._unwatched():
            samples = list(info.sample_inputs_func(info, "cpu", devices.torch_dtype(dtype), False))
    except Exception as error:
        raise Unsupported(f"torch cannot make its samples ({describe(error)})") from None
    for sample in samples:
        given = (sample.input, *sample.args), sample.kwargs
        if sample.kwargs.get("momentum") == 0:  # The running statistics change by rounding alone.
            continue
        if all(x.layout == torch.strided for x in leaves(given) if isinstance(x, torch.Tensor)):
            args, attrs = map_leaves(given, converted)
            yield Recipe(function, args, attrs, is_of_dtype=info.full_name in _OF_DTYPE)
