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
        for output, seed in pairs:
            # `grad` makes contiguous copies of the gradients that it is given. A hook's stay.
            if not seed.is_contiguous():
                output.register_hook(lambda _, seed=seed: seed)
        return list(paddle.grad(outputs, inputs, seeds, allow_unused=True))
