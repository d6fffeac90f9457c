"""Scores our verdicts on torch's own operator samples, beside torch's default tolerances.

Each operator of `op_db` is the kernel, and its own reference in float64. A failure is a false
alarm unless `DEFECTS` lists it. For a seeded error, the result or the gradient is scaled a little.
Choose constants on the calibration half, and quote the scoring half.
"""

from __future__ import annotations

import argparse
import fnmatch
import functools
import itertools
import random
import sys
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytest
import torch
from harness import Listener, run_tests
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from pytest_opverify import Op, op_case

# This wrapper hides an operator's use of the generator, by which random samples are told apart.
database.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
OPERATORS = {info.full_name: info for info in database.op_db}


@dataclass(frozen=True)
class Kind:
    dtype: str
    samples: int
    """For each operator. One of them also gets a seeded error."""
    factor: float


KINDS = {
    "float32": Kind("float32", 4, 1 + 2**-13),
    "bfloat16": Kind("bfloat16", 4, 1 + 2**-4),
    "gradient": Kind("float32", 2, 1 + 2**-13),
}
# Finite differences of a larger output would take most of the run's time.
LARGEST_FOR_GRADIENT = 100_000
# `is_usable` also leaves out samples that are random, sparse or empty, or that torch cannot run.
LEFT_OUT = {
    "it reads memory that is no input": "resize_ resize_as_ as_strided.partial_views",
    "it is unique only up to sign or order": "svd linalg.svd linalg.eig linalg.eigvals linalg.eigh "
    "qr linalg.qr geqrf",
    "its meaning depends on the dtype": "to bfloat16 half float double chalf cfloat cdouble "
    "nextafter hash_tensor linalg.matrix_rank* linalg.pinv.singular",
}
# Their indices repeat, so no one input decides an output. `op_db` has ".grad" variants instead.
NO_GRADIENT = "nn.functional.max_unpool?d"
TIES = "*sort topk kthvalue *median mode cummax cummin m??.reduction_with_dim *argmax *argmin"
DEFECTS = {
    ("as_strided_scatter", "gradient"): "it zeroes the input's gradient outside the view",
    ("matrix_exp", "bfloat16"): "half types have no approximation of their own",
}


def matches(name: str, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())


def half_of(name: str) -> str:
    """The variants of an operator share its kernels, and so its half."""
    return ("calibration", "scoring")[zlib.crc32(OPERATORS[name].name.encode()) % 2]


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def widened(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.to(widened(leaf.dtype))
    is_inexact = isinstance(leaf, torch.dtype) and (leaf.is_floating_point or leaf.is_complex)
    return torch.promote_types(leaf, torch.float64) if is_inexact else leaf


@dataclass(frozen=True)
class Sample:
    operator: str
    kind: str
    number: int
    given: Any
    """torch's `SampleInput`."""
    factor: float = 1

    def __str__(self) -> str:
        return f"{self.operator} {self.kind} {self.number}{' seeded' if self.factor != 1 else ''}"

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Fresh copies."""

        def copy(x: torch.Tensor) -> torch.Tensor:
            return x.detach().clone(memory_format=torch.contiguous_format)

        return tree_map_only(torch.Tensor, copy, self._arguments)

    @property
    def _arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.given.input, *self.given.args), self.given.kwargs

    def function(self, factor: float = 1) -> Callable[..., Any]:
        """The operator, with its result or its gradient times `factor`."""
        info = OPERATORS[self.operator]

        def scaled(y: torch.Tensor) -> torch.Tensor:
            return y * factor if y.is_floating_point() or y.is_complex() else y

        def hooked(x: torch.Tensor) -> torch.Tensor:
            if x.requires_grad:
                x = x.clone()
                x.register_hook(lambda grad: None if grad is None else grad * factor)
            return x

        def call(*args: Any, **kwargs: Any) -> Any:
            if self.kind != "gradient":
                result = info.op(*args, **kwargs)
                return result if factor == 1 else tree_map_only(torch.Tensor, scaled, result)
            if factor != 1:
                args, kwargs = tree_map_only(torch.Tensor, hooked, (args, kwargs))
            # As in torch's own tests. These keep a symmetric input symmetric, for example.
            result = info.gradcheck_wrapper(info.op, *args, **kwargs)
            return self.given.output_process_fn_grad(result)

        call.__name__ = self.operator
        return call

    def values(self, is_wide: bool = False) -> list[torch.Tensor]:
        """The outputs or the gradients, without the plugin."""
        args, kwargs = tree_map(widened, self.arguments()) if is_wide else self.arguments()
        pairs = zip(tensors_in((args, kwargs)), tensors_in(self._arguments), strict=True)
        inputs = [copy.requires_grad_() for copy, x in pairs if x.requires_grad]
        outputs = tensors_in(self.function(self.factor)(*args, **kwargs))
        if self.kind != "gradient":
            return outputs
        outputs = [y for y in outputs if y.requires_grad]
        rng = torch.Generator().manual_seed(0)
        incoming = [torch.randn(y.shape, generator=rng).to(y.dtype) for y in outputs]
        return list(torch.autograd.grad(outputs, inputs, incoming, materialize_grads=True))

    def options(self) -> dict[str, Any]:
        """What a user would say in the marker."""
        (args, kwargs), before = self.arguments(), by_key(*self._arguments)
        outputs = tensors_in(self.function()(*args, **kwargs))
        written = [key for key, now in by_key(args, kwargs).items() if differ(now, before[key])]
        options: dict[str, Any] = {"inplace": written} if written else {}
        dtypes = [str(y.dtype).removeprefix("torch.") for y in outputs]
        if set(dtypes) != {KINDS[self.kind].dtype}:
            options["out_dtype"] = dtypes
        if matches(self.operator, TIES):
            options["ties"] = "any"
        return options

    def check(self, op: Op) -> None:
        def as_array(x: torch.Tensor) -> Any:
            """Any other stays a tensor, which `op` does not round to the case's dtype."""
            is_data = x.dtype == getattr(torch, op.dtype.name)
            return x.float().numpy().astype(op.dtype) if is_data else x

        args, kwargs = tree_map_only(torch.Tensor, as_array, self.arguments())
        if self.kind != "gradient":
            return op.check(*args, **kwargs)
        given = by_key(*self._arguments).items()
        no_grad = [key for key, own in given if own and not any(x.requires_grad for x in own)]
        return op.check_grad(*args, no_grad=no_grad, **kwargs)

    def torch_rejects(self) -> bool:
        actual = self.values()
        truth = replace(self, factor=1).values(is_wide=True)
        expected = [wide.to(y.dtype) for y, wide in zip(actual, truth, strict=True)]
        try:
            torch.testing.assert_close(actual, expected, equal_nan=True)
        except AssertionError:
            return True
        return False


def by_key(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int | str, list[torch.Tensor]]:
    return {key: tensors_in(value) for key, value in (*enumerate(args), *kwargs.items())}


def differ(these: Sequence[torch.Tensor], those: Sequence[torch.Tensor]) -> bool:
    pairs = zip(these, those, strict=True)
    return any(x.shape != y.shape or ((x != y) & (x == x)).any() for x, y in pairs)


def is_usable(sample: Sample) -> bool:
    if sample.operator == "nn.functional.rms_norm" and sample.given.kwargs.get("eps") is None:
        return False  # Its default is the dtype's.
    state = torch.get_rng_state()
    try:
        values = [*sample.values(), *sample.values(is_wide=True)]
        args, kwargs = sample.arguments()
        size = sum(y.numel() for y in tensors_in(sample.function()(*args, **kwargs)))
    except Exception:
        return False
    if not size or (sample.kind == "gradient" and size > LARGEST_FOR_GRADIENT):
        return False
    is_dense = all(y.layout == torch.strided for y in values)
    return is_dense and any(y.numel() for y in values) and torch.equal(state, torch.get_rng_state())


def draw(name: str, kind: str, seed: int) -> Iterator[Sample]:
    info, dtype = OPERATORS[name], getattr(torch, KINDS[kind].dtype)
    is_gradient = kind == "gradient"
    if info.has_nondeterministic_output or matches(name, " ".join(LEFT_OUT.values())):
        return
    if dtype not in info.supported_dtypes("cpu"):
        return
    if is_gradient and (not info.supports_autograd or matches(name, NO_GRADIENT)):
        return
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(zlib.crc32(f"{name} {kind} {seed}".encode()))
    every = list(enumerate(info.sample_inputs_func(info, "cpu", dtype, is_gradient)))
    random.shuffle(every)
    usable = filter(is_usable, (Sample(name, kind, *each) for each in every))
    chosen = list(itertools.islice(usable, KINDS[kind].samples))
    yield from chosen
    for sample in chosen:
        if differ((seeded := replace(sample, factor=KINDS[kind].factor)).values(), sample.values()):
            yield seeded
            return


@dataclass(frozen=True)
class Score:
    title: str
    operator: str
    kind: str
    is_seeded: bool
    ours: str
    """The case's outcome, "rejected" if a comparison failed, or "error"."""
    message: str
    torch_rejects: bool
    seconds: float

    @property
    def is_defect(self) -> bool:
        return (self.operator, self.kind) in DEFECTS


def score(names: Sequence[str], kinds: Sequence[str], seed: int) -> list[Score]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    found: dict[str, Score] = {}

    def make_test(sample: Sample) -> Any:
        ref, is_seeded = sample.function(), sample.factor != 1
        theirs = sample.torch_rejects()

        @op_case(
            sample.function(sample.factor) if is_seeded else ref, ref=ref, ref_backend="torch",
            backends="torch", places="cpu", dtypes=KINDS[sample.kind].dtype, **sample.options(),
        )  # fmt: skip
        def test(op: Op, request: pytest.FixtureRequest) -> None:
            ours, message, start = "", "", time.perf_counter()
            try:
                sample.check(op)
            except Exception as error:
                # An error that blames the reference or the test is a `ValueError`.
                is_verdict = isinstance(error, AssertionError) and not isinstance(error, ValueError)
                ours = "rejected" if is_verdict else "error"
                message = f"{type(error).__name__}: {error}"
            verdicts = ours, message, theirs, time.perf_counter() - start
            found[request.node.nodeid] = Score(
                str(sample), sample.operator, sample.kind, is_seeded, *verdicts
            )

        return test

    samples = [sample for name in names for kind in kinds for sample in draw(name, kind, seed)]
    listener = Listener()
    _, output = run_tests({f"test {sample}": make_test(sample) for sample in samples}, listener)
    if len(found) < len(samples):
        sys.exit(output)
    for name, case in listener.cases.items():
        if not found[name].ours:
            reason = case.get("message") or case.get("reason", "")
            found[name] = replace(found[name], ours=case["outcome"], message=reason)
    return list(found.values())


def row(label: str, scores: Sequence[Score]) -> str:
    right = [s for s in scores if not s.is_seeded and not s.is_defect]
    seeded = [s for s in scores if s.is_seeded and not s.is_defect]
    defects = [s for s in scores if not s.is_seeded and s.is_defect]

    def rejected(some: Sequence[Score]) -> str:
        ours, theirs = sum(s.ours == "rejected" for s in some), sum(s.torch_rejects for s in some)
        return f"{len(some)} | {ours} / {theirs}"

    gaps = sum(s.ours not in ("verified", "rejected") for s in right)
    return f"| {label} | {rejected(right)} | {gaps} | {rejected(seeded)} | {rejected(defects)} |"


def remark(score: Score) -> str:
    if score.is_defect:
        return "DEFECT" if score.ours == "rejected" and not score.is_seeded else ""
    if score.is_seeded:
        return "MISSED" if score.torch_rejects and score.ours != "rejected" else ""
    return {"verified": "", "rejected": "FALSE ALARM"}.get(score.ours, "NO VERDICT")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=["calibration", "scoring", "both"], default="both")
    parser.add_argument("--operators", nargs="+", default=["*"], help="names or patterns")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples and their data")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="show each case that we get wrong")
    options = parser.parse_args()
    halves = ["calibration", "scoring"] if options.half == "both" else [options.half]
    names = [
        name
        for name in OPERATORS
        if matches(name, " ".join(options.operators)) and half_of(name) in halves
    ]
    if not names:
        parser.error(f"no operator of {' or '.join(halves)} matches {' '.join(options.operators)}")
    work = functools.partial(score, kinds=options.kinds, seed=options.seed)
    with ProcessPoolExecutor(options.jobs) as pool:
        parts = pool.map(work, [names[job :: options.jobs] for job in range(options.jobs)])
        scores = sorted((s for part in parts for s in part), key=lambda s: (remark(s), s.title))
    left_out = sorted(set(names) - {s.operator for s in scores})
    if options.verbose:
        for s in filter(remark, scores):
            print(f"{remark(s)} {s.title} ({half_of(s.operator)}): {s.ours}. {s.message}")
        slowest = sorted(scores, key=lambda s: -s.seconds)[:5]
        print("Slowest:", ", ".join(f"{s.title} {s.seconds:.1f} s" for s in slowest))
        print("Left out:", " ".join(left_out))
    used = f"{len(names) - len(left_out)} of {len(names)} operators"
    print(f"torch {torch.__version__}, {used}. Each pair is ours / torch's defaults.")
    print(
        "| Samples | Right | False alarms | No verdict | Seeded | Caught | Defective | Rejected |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for half in halves:
        own = [s for s in scores if half_of(s.operator) == half]
        for kind in options.kinds:
            print(row(f"{half}, {kind}", [s for s in own if s.kind == kind]))
    print(row("all", scores))


if __name__ == "__main__":
    main()
