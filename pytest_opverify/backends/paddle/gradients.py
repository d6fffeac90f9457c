"""Paddle's automatic gradients of a Python function, in either mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from pytest_opverify.backends.paddle.graph import is_symbol

__tracebackhide__ = True


def differentiate(
    forward: Callable[..., list[Any]], inputs: list[Any], incoming: list[Any]
) -> list[Any]:
    for tensor in inputs:
        tensor.stop_gradient = False
    with paddle.set_grad_enabled(True):
        pairs = [p for p in zip(forward(*inputs), incoming, strict=True) if not p[0].stop_gradient]
        if not pairs:
            return [None] * len(inputs)
        outputs, seeds = map(list, zip(*pairs, strict=True))
        if is_symbol(inputs[0]):
            return list(paddle.static.gradients(outputs, inputs, seeds))
        outputs = [out if seed.is_contiguous() else _handing_on(seed)(out) for out, seed in pairs]
        return list(paddle.grad(outputs, inputs, seeds, allow_unused=True))


def _handing_on(seed: Any) -> Any:
    """A last step whose gradient is `seed` itself. `paddle.grad` would make a contiguous copy."""

    class HandOn(paddle.autograd.PyLayer):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, output: Any) -> Any:
            return seed.detach()  # Any tensor of that shape will do, but for `output` itself.

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            return seed

    return HandOn.apply
