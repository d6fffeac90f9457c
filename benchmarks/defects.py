"""Faults that `op.explore` finds in the frameworks' own kernels, each shown without the plugin.

Such a kernel is right on ordinary data. In the families named here it is not counted as right.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import inf, isclose, isnan, nan
from typing import Any

import paddle
import torch

F, P = torch.nn.functional, paddle.nn.functional


@dataclass(frozen=True)
class Defect:
    families: str
    call: str
    run: Callable[[], Any]
    right: float

    def observed(self) -> Any:
        try:
            return float(self.run())
        except Exception as error:
            return type(error).__name__

    def is_present(self) -> bool:
        found = self.observed()
        if isinstance(found, str):
            return True
        return not (isclose(found, self.right, rel_tol=0.1) or (isnan(found) and isnan(self.right)))


def vector(value: float) -> Any:
    return paddle.full([16], value)


def paddle_slope(function: Callable[..., Any], values: list[float]) -> Any:
    x = paddle.to_tensor(values, stop_gradient=False)
    return paddle.grad(function(x), x)[0][0]


def logcumsumexp_slope() -> Any:
    x = torch.tensor([96.0, 1, 1, 1, 1, 1, 1], dtype=torch.bfloat16, requires_grad=True)
    incoming = torch.tensor([1, -1, 1, -1, 1, -1, 0.5], dtype=torch.bfloat16)
    return torch.autograd.grad(x.logcumsumexp(0), x, incoming)[0][0]


def empty_bmm() -> int:
    wrong = 0
    for size in range(1, 33):
        paddle.full([1, size, size], 7.0)  # Freed at once, for the result to reuse.
        wrong += int(
            (paddle.bmm(paddle.zeros([1, size, 0]), paddle.zeros([1, 0, size])) != 0).any()
        )
    return wrong


DEFECTS = {
    ("bmm", "paddle"): Defect(
        "empty", "the count of nonzero results among 32 bmm with K = 0", empty_bmm, 0
    ),
    ("cube", "paddle"): Defect("inf", "(-inf) ** 3", lambda: (vector(-inf) ** 3)[0], -inf),
    ("softmax", "paddle"): Defect("nan", "softmax of NaN", lambda: P.softmax(vector(nan))[0], nan),
    ("relu", "paddle"): Defect("nan", "relu(NaN)", lambda: P.relu(vector(nan))[0], nan),
    ("logsumexp", "paddle"): Defect("inf", "logsumexp(inf)", lambda: vector(inf).logsumexp(), inf),
    ("log_sigmoid", "paddle"): Defect(
        "inf", "log_sigmoid(-inf)", lambda: P.log_sigmoid(vector(-inf))[0], -inf
    ),
    ("logcumsumexp", "paddle"): Defect(
        "nan", "logcumsumexp of NaN", lambda: vector(nan).logcumsumexp()[0], nan
    ),
    ("silu", "paddle"): Defect(
        "gradients", "slope of silu at -99", lambda: paddle_slope(P.silu, [-99.0]).round(), 0
    ),
    ("prod", "paddle"): Defect(
        "gradients", "slope of prod([0, 2, 3])", lambda: paddle_slope(paddle.prod, [0.0, 2, 3]), 6
    ),
    ("conv1d", "paddle"): Defect(
        "empty",
        "channels of a conv1d from 0 to 2",
        lambda: P.conv1d(paddle.zeros([1, 0, 4]), paddle.zeros([2, 0, 1])).shape[1],
        2,
    ),
    ("conv1d", "torch"): Defect(
        "empty",
        "channels of a conv1d from 0 to 2",
        lambda: len(F.conv1d(torch.zeros(0, 4), torch.zeros(2, 0, 1))),
        2,
    ),
    ("batch_norm", "torch"): Defect(
        "empty",
        "size of a batch_norm of 0 channels",
        lambda: torch.batch_norm(
            torch.zeros(2, 0), torch.zeros(0), torch.zeros(0), None, None, True, 0, 1e-3, False
        ).numel(),
        0,
    ),
    ("logcumsumexp", "torch"): Defect(
        "gradients", "bfloat16 slope of logcumsumexp at 96", logcumsumexp_slope, 0.5
    ),
    ("erf", "torch"): Defect(
        "small, subnormals",
        "bfloat16 erf(1e-20)",
        lambda: torch.full([64], 1e-20).bfloat16().erf()[0],
        1.128e-20,
    ),
    ("sinh", "torch"): Defect(
        "large", "sinh(89)", lambda: torch.full([64], 89.0).sinh()[0], 2.245e38
    ),
    ("sign", "torch"): Defect("nan", "sign(NaN)", lambda: torch.tensor(nan).sign(), nan),
}

if __name__ == "__main__":
    for (_, backend), defect in DEFECTS.items():
        state = "" if defect.is_present() else " (not on this machine)"
        print(f"{backend}: {defect.call} is {defect.observed()}, not {defect.right}{state}")
