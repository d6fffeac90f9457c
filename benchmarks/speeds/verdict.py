"""The time and memory that a verdict takes, beside the least work that any check must do."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import failure_of, run_tests
from timing import best_in_turn

from pytest_opverify import Gen, Op, op_case
from speeds.rows import Row
from speeds.suites import Project

Calls = tuple[Callable[[], object], Callable[[], object]]
"""Ours, and the peer's."""

_EPS = 1e-6
_WIDTHS = {"softmax": 1000, "rms_norm": 4096}
_TEST = """
import sys
sys.path.insert(0, {folder!r})
from speeds import verdict

@verdict.case({name!r})
def test(op, gen):
    verdict.check_{name}(op, gen, {height})
"""


def softmax(x: np.ndarray) -> np.ndarray:
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def softmax_backward(grad: np.ndarray, x: np.ndarray) -> np.ndarray:
    y = softmax(x)
    return y * (grad - (grad * y).sum(-1, keepdims=True))


def wrong_softmax(x: np.ndarray) -> np.ndarray:
    y = softmax(x)
    y.flat[-1] *= 1.5
    return y


def foreach_exp(xs: list[np.ndarray]) -> list[np.ndarray]:
    return [np.exp(x) for x in xs]


def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + _EPS) * weight


class FusedRMSNorm(torch.autograd.Function):
    """It has a backward of its own, as a library's kernel does."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + _EPS)
        ctx.save_for_backward(unit := x * scale, scale, weight)
        return unit * weight

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        unit, scale, weight = ctx.saved_tensors
        inner = grad * weight
        return scale * (inner - unit * (inner * unit).mean(-1, keepdim=True)), (grad * unit).sum(0)


OPERATORS: dict[str, tuple[Callable[..., Any], Callable[..., Any], dict[str, str]]] = {
    "matmul": (lambda a, b: a @ b, lambda a, b: a @ b, {}),
    "softmax": (lambda x: softmax(x), softmax, {}),
    "wrong_softmax": (wrong_softmax, softmax, {}),
    "foreach_exp": (lambda xs: foreach_exp(xs), foreach_exp, {}),
    "rms_norm": (FusedRMSNorm.apply, rms_norm, {"backends": "torch", "ref_backend": "torch"}),
}


def case(name: str) -> Any:
    kernel, ref, options = OPERATORS[name]
    return op_case(kernel, ref=ref, places="cpu", dtypes="float32", **options)


def right_matmul(op: Op, gen: Gen, size: int) -> Calls:
    a, b = gen((size, size)), gen((size, size))
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    return lambda: op.check(a, b), lambda: (a @ b, wide_a @ wide_b)


def one_element_off(op: Op, gen: Gen, height: int) -> Calls:
    x = gen((height, _WIDTHS["softmax"]))
    wide = x.astype(np.float64)

    def fail() -> None:
        assert failure_of(op.check, x), "the wrong element passed"

    return fail, lambda: (wrong_softmax(x), softmax(wide))


def long_list(op: Op, gen: Gen, length: int) -> Calls:
    xs = [gen(8) for _ in range(length)]
    return lambda: op.check(xs), lambda: op.check(xs[: length // 10])


def check_softmax(op: Op, gen: Gen, height: int) -> None:
    op.check_grad(gen((height, _WIDTHS["softmax"])), backward=softmax_backward)


def check_rms_norm(op: Op, gen: Gen, height: int) -> None:
    rms_norm_gradient(op, gen, height)[0]()


def rms_norm_gradient(op: Op, gen: Gen, height: int) -> Calls:
    arrays = gen((height, _WIDTHS["rms_norm"])), gen(_WIDTHS["rms_norm"])

    def bare() -> None:
        for function, dtype in ((FusedRMSNorm.apply, torch.float32), (rms_norm, torch.float64)):
            x, weight = (torch.from_numpy(array).to(dtype).requires_grad_() for array in arrays)
            torch.autograd.grad(function(x, weight), (x, weight), x.detach())

    return lambda: op.check_grad(*arrays), bare


def seconds(name: str, make: Callable[[Op, Gen, int], Calls], size: int) -> tuple[float, float]:
    times: dict[str, float] = {}

    @case(name)
    def test(op: Op, gen: Gen) -> None:
        ours, peer = make(op, gen, size)
        times.update(best_in_turn({"ours": ours, "peer": peer}, 3))

    code, output = run_tests({f"test {name}": test})
    if code or not times:
        sys.exit(output)
    return times["ours"], times["peer"]


def megabytes(name: str, height: int) -> tuple[float, float]:
    """How far the process's peak rises above that of a tiny input, and the size of the input."""
    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder, "project"), (), "cases: 1 verified")
        project.path.mkdir()
        # The first run only writes the bytecode.
        for own in (2, 2, height):
            text = _TEST.format(folder=str(Path(__file__).parents[1]), name=name, height=own)
            (project.path / "test_peak.py").write_text(text)
            peaks.append(project.run().megabytes)
    return peaks[2] - peaks[1], 4 * height * _WIDTHS[name] / 1e6


def rows(scale: float) -> Iterator[Row]:
    side, height, tokens, length = (max(10, int(n * scale)) for n in (1024, 1000, 512, 3000))
    both, norm = "kernel and reference", f"`op.check_grad` of a {tokens} x 4096 RMS norm"
    work = f"`op.check` of a right {side} x {side} matmul"
    yield Row(work, both, *seconds("matmul", right_matmul, side), 8)
    work = f"`op.check` of a {height} x 1000 softmax with one element 50% off"
    yield Row(work, both, *seconds("wrong_softmax", one_element_off, height), 30)
    yield Row(norm, "one backward of each", *seconds("rms_norm", rms_norm_gradient, tokens), 15)
    work = f"{norm}, peak memory with a torch reference"
    yield Row(work, "the input", *megabytes("rms_norm", tokens), 20, "MB")
    work = f"`op.check_grad` of a {2 * height} x 1000 softmax, peak memory with a NumPy reference"
    yield Row(work, "the input", *megabytes("softmax", 2 * height), 20, "MB")
    work = f"`op.check` of a list of {length:,} tensors"
    yield Row(work, f"one of {length // 10:,}", *seconds("foreach_exp", long_list, length), 12)
