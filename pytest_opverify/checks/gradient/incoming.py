"""The gradients that a check sends into the backward."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_opverify.checks.conditioning import random_signs
from pytest_opverify.core.arguments import arrays_in
from pytest_opverify.core.dtypes import Array, kind_of, rounded
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.trees import leaves
from pytest_opverify.core.views import SLICED, STRIDE_0, TRANSPOSED, repeated

__tracebackhide__ = True


@dataclass(frozen=True)
class Incoming:
    arrays: list[Array]
    """One for each floating output."""
    description: str
    layout: str = ""
    meets_kinks: bool = False
    otherwise: Incoming | None = None
    """What to send where the backend cannot make that layout."""

    def in_layouts(self, *layouts: str) -> list[Incoming]:
        """Itself, and the same values as views."""
        views = (
            dataclasses.replace(self, description=f"{self.description} as a {x} view", layout=x)
            for x in layouts or (TRANSPOSED, SLICED, STRIDE_0)
        )
        return [self, *views]


def stated_incoming(given: Any, outputs: Sequence[Array]) -> Incoming:
    is_literal = len(outputs) == 1 and not arrays_in(given)
    arrays = [np.asarray(x) for x in ([given] if is_literal else leaves(given)) if x is not None]
    shapes = [[array.shape for array in side] for side in (arrays, outputs)]
    if shapes[0] != shapes[1]:
        raise UsageError(
            f"op.check_grad: grad_output has the shapes {shapes[0]}, but the floating outputs "
            f"have {shapes[1]}. Give one array for each."
        )
    return Incoming(_like(arrays, outputs), "grad_output")


def random_incoming(
    outputs: Sequence[Array], kinked: Array, undefined: Array, rng: np.random.Generator
) -> list[Incoming]:
    """The masks cover all outputs together. The first of the result is zero at every kink."""
    is_complex = any(kind_of(output.dtype) == "complex" for output in outputs)
    # None is small, so that no element of the gradient is small for that reason.
    signs = random_signs(rng, np.empty(kinked.shape, complex if is_complex else float))
    weights = rng.uniform(0.5, 1, kinked.shape) * signs
    ends = np.cumsum([output.size for output in outputs])[:-1]

    def only(mask: Array) -> list[Array]:
        return _like(np.split(weights * (mask & ~undefined), ends), outputs)

    # A kink allows a range of gradients, in which an error elsewhere could hide.
    every = Incoming(only(~kinked), "a random incoming gradient").in_layouts(TRANSPOSED, SLICED)
    if kinked.any():
        every.append(Incoming(only(kinked), "the outputs that lie at a kink", meets_kinks=True))
    if undefined.any():
        return every
    # As after a sum over the first axis, and over all.
    by_row, uniform = (
        Incoming(
            [repeated(array, tuple(range(array.ndim))[:count]) for array in only(~undefined)],
            f"an incoming gradient with stride 0 on {what}",
            STRIDE_0,
            bool(kinked.any()),
        )
        for what, count in (("its first axis", 1), ("every axis", None))
    )
    # Under random signs, a term such as softmax's sum over the row nearly vanishes.
    packed = dataclasses.replace(uniform, description="a uniform incoming gradient", layout="")
    return [*every, by_row, dataclasses.replace(uniform, otherwise=packed)]


def _like(arrays: Sequence[Array], outputs: Sequence[Array]) -> list[Array]:
    return [
        rounded(array if kind_of(o.dtype) == "complex" else array.real, o.dtype).reshape(o.shape)
        for array, o in zip(arrays, outputs, strict=True)
    ]
