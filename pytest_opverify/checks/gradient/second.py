"""The second order: the gradient of a backward."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from pytest_opverify.checks.gradient.autodiff import autodiff_of
from pytest_opverify.checks.gradient.backward import (
    Backward,
    Incoming,
    heeded,
    smooth_incoming,
)
from pytest_opverify.core.backend import SupportsGradients
from pytest_opverify.core.case import Kernel
from pytest_opverify.core.current import current
from pytest_opverify.core.errors import Mendable, Unsupported
from pytest_opverify.core.oracle import INCOMING

__tracebackhide__ = True


def second_order(first: Backward, expected: Any, stated: Incoming | None) -> Backward:
    """The backward as a kernel of its own, which also takes the incoming gradient."""
    subject, kernel, given = first.subject, first.subject.invoker.kernel, first.arguments
    if first.own is None and kernel.function is None:
        raise Unsupported("an operator that runs by slots has no second gradient")
    if not isinstance(first.place._backend, SupportsGradients):
        lack = Unsupported if subject.invoker.case.has_other_backends else Mendable
        raise lack(f"{first.place.backend} cannot differentiate a backward. Use grad_order=1")

    def adapt(function: Callable[..., Any], /, *args: Any, **attrs: Any) -> Any:
        incoming, place = attrs.pop(INCOMING), current().place  # type: ignore[union-attr]
        if kernel.adapt and not first.own:
            function = functools.partial(kernel.adapt, function)
        inputs = first.forward_of(function, args, attrs, ())[1]
        found = first.on_tensors(function, place, args, attrs, incoming)
        return [
            t * 0 if gradient is None else gradient
            for gradient, t in zip(found, inputs, strict=True)
        ]

    def ref(*args: Any, **attrs: Any) -> Any:
        return autodiff.gradients(args, attrs, attrs.pop(INCOMING))  # type: ignore[union-attr]

    incoming = heeded(first, (stated or smooth_incoming(first.outputs, seed=1)[0]).arrays)
    autodiff = None if expected is None else autodiff_of(first, expected)
    has_own = (
        autodiff
        and autodiff.probe(incoming).once()
        and not any(a.dtype.kind == "c" for a in incoming)
    )
    # Else differences of the kernel's own backward in float64, which has just been verified.
    in_place = tuple({INCOMING} & set(subject.invoker.case.oracle.in_place or ()))
    derived = subject.derived(
        Kernel(first.own or kernel.function, None, adapt),
        ref=ref if has_own else None,
        in_place=in_place,
    )
    arguments = dataclasses.replace(given, attrs={**given.attrs, INCOMING: incoming})
    left_out = {given.keys[index] for index in set(given.floating) - set(first.wanted)}
    second = Backward(derived, arguments, [*left_out], None)
    second.title, second.may_be_silent = f"{subject.title}, second order", False
    return second
