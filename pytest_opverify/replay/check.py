"""Judges one replayed call: finds valid values for it, and makes the check that suits it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pytest

from pytest_opverify.checks.failure import failure
from pytest_opverify.checks.reference import quietly
from pytest_opverify.core.arguments import Arguments, arrays_in, arrays_of
from pytest_opverify.core.arrays import same_bits
from pytest_opverify.core.data import Gen
from pytest_opverify.core.dtypes import Array, DType, is_half, is_inexact, widened
from pytest_opverify.core.errors import Unsupported, UsageError, WrongPlaceError
from pytest_opverify.core.evidence import RESULT, Match, is_disagreement
from pytest_opverify.core.names import EAGER
from pytest_opverify.core.oracle import Oracle
from pytest_opverify.core.recording import DEVICE, Recipe, SupportsRecording, Word
from pytest_opverify.op import Op
from pytest_opverify.replay import traits
from pytest_opverify.replay.calls import Call
from pytest_opverify.replay.inputs import (
    EXTREMES,
    VALID,
    Style,
    arguments_of,
    restyled,
    telling_styles,
)
from pytest_opverify.replay.rehearsal import (
    TOO_LARGE,
    Rehearsal,
    TooLarge,
    lack_in,
    reason_in,
    require_memory,
)
from pytest_opverify.report.record import FALLS_BACK, NOT_REBUILT

__tracebackhide__ = True

# Each costs thousands of calls.
_MOST_RANDOM_SAMPLES = 2
_ITSELF = "on the CPU this kernel is its own reference"


class Uncompared(Unsupported):
    """The call is valid, and there is nothing to compare its result with."""


class Replay:
    def __init__(self, op: Op, call: Call) -> None:
        self._op, self._call, self._run, self._place = op, call, op._run, op.place
        self._name = call.plain_name
        # A call and its gradient get the same values.
        key = repr((call.name, [tensor.shape for tensor in call.tensors]))
        self._rng = Gen(op.dtype, op._gen._seed, key).rng

    def judge(self) -> None:
        """Returns with the verdict on the case's run, or raises a disagreement."""
        run = self._run
        try:
            with quietly():
                self._samples() if self._call.samples else self._recorded()
        except Uncompared as reason:
            run.gap = ("uncompared", str(reason))
        except Unsupported as reason:
            run.gap = ("skipped", f"{NOT_REBUILT}{reason}")
        except MemoryError:
            run.gap = ("skipped", NOT_REBUILT + TOO_LARGE)
        except Exception as error:
            if isinstance(error, WrongPlaceError) and error.lack:
                run.gap = ("not implemented", FALLS_BACK + error.lack)
                return
            is_wrong = is_disagreement(error) and not isinstance(error, WrongPlaceError)
            if not is_wrong and (lack := lack_in(error)):
                run.gap = ("not implemented", lack)
                return
            if run.case.mode == EAGER or is_wrong:
                raise
            # Nobody has promised that an eager program's call can be traced.
            refusal = f"{run.case.mode} mode refuses it ({reason_in(error)})"
            run.gap = ("skipped", NOT_REBUILT + refusal)
        if run.gap and not run.attempts:
            run.has_op = False  # Or else the test would be blamed for never running it.

    def _recorded(self) -> None:
        call, agreements = self._call, self._run.agreements[RESULT]
        require_memory(sum(t.size for t in (*call.tensors, *call.results)), call.is_gradient)
        first = self._first_valid()
        self._check(first)
        if first.is_random or first.recipe.gradients or not call.tensors:
            return
        if traits.PICKING.fullmatch(self._name) and call.tensors[0].size:
            for style in EXTREMES if is_inexact(call.tensors[0].dtype) else ():
                self._check(self._rehearsed(self._recipe(style)))
        is_unchanged, tried, same = first.returns_its_input, 0, 0
        for style in telling_styles(call):
            # A kernel would pass that writes a constant, its input, or nothing.
            is_weak = bool(agreements.constant or not agreements.count)
            # What becomes of an infinity may depend on the dtype, as in Paddle's `clip`.
            if not (is_weak or (is_unchanged and math.inf not in style.pool)):
                return
            with contextlib.suppress(Unsupported):
                other = self._rehearsed(self._recipe(style))
                is_same = all(map(same_bits, other.results, first.results))
                is_changed = is_unchanged and not other.returns_its_input
                # One element decides the result of `any`, so an equal one tells something too.
                is_decisive = style.last is not None and other.results[0].dtype == np.bool_
                if is_changed or (is_weak and (is_decisive or not is_same)):
                    self._check(other)
                tried, same, is_unchanged = tried + 1, same + is_same, is_unchanged != is_changed
        # Otherwise the constant is the operator's own, as for `zeros_like`.
        if agreements.constant and not 0 < same == tried:
            raise Uncompared(f"a result of all {agreements.constant} would have passed")

    def _samples(self) -> None:
        """Those without a verdict are only counted, unless no other has one."""
        assert self._call.samples is not None
        checked: list[Recipe] = []
        reasons: list[Unsupported] = []
        random, agreements = 0, self._run.agreements[RESULT]
        for recipe in self._call.samples(self._op.dtype, self._place, self._op._gen._seed):
            try:
                rehearsal = self._rehearsed(recipe)
                random += rehearsal.is_random
                if rehearsal.is_random and random > _MOST_RANDOM_SAMPLES:
                    raise Unsupported("two random samples stand for the others")
                self._check(rehearsal)
                checked.append(recipe)
            except Unsupported as reason:
                reasons.append(reason)
        if not checked:
            raise next(iter(reasons), Unsupported("the corpus has no sample of it in this dtype"))
        self._run.samples += Counter({"checked": len(checked), "without a verdict": len(reasons)})
        if traits.FILLING.fullmatch(self._name):
            return
        for style in telling_styles(self._call):
            for recipe in checked:
                if not agreements.constant:
                    return
                given = restyled(Arguments(recipe.args, recipe.attrs), self._rng, style)
                with contextlib.suppress(Unsupported):
                    self._check(self._rehearsed(dataclasses.replace(recipe, args=given.args)))
        if agreements.constant:
            raise Uncompared(f"a result of all {agreements.constant} would have passed")

    def _first_valid(self) -> Rehearsal:
        taken: list[Rehearsal] = []
        refusals: list[Unsupported] = []
        for style in VALID if self._call.tensors else VALID[:1]:
            recipe = self._recipe(style)
            try:
                rehearsal = self._rehearsed(recipe)
            except TooLarge:
                raise
            except Unsupported as refusal:
                refusals.append(refusal)
                continue
            if not any(a.dtype.kind in "fc" and np.isnan(a).any() for a in rehearsal.results):
                return rehearsal
            taken = taken or [rehearsal]
        if not taken:
            raise refusals[0]
        return taken[0]

    def _recipe(self, style: Style) -> Recipe:
        call, place = self._call, self._place
        if not isinstance(backend := place._backend, SupportsRecording):
            raise Unsupported(f"the backend {place.backend} replays no calls")
        given = arguments_of(call, self._rng, style).mapped(
            lambda leaf: place.native if isinstance(leaf, Word) and leaf == DEVICE else leaf
        )
        with place._unwatched():
            recipe = backend.rebuild(call.name, given.args, given.attrs, place)
        wanted = {key for key, t in zip(given.keys, call.tensors, strict=True) if t.gradient}
        return dataclasses.replace(recipe, gradients=wanted) if wanted else recipe

    def _rehearsed(self, recipe: Recipe) -> Rehearsal:
        if traits.has_several_right_results(self._name, recipe):
            raise Uncompared("it has more than one right result")
        if self._name.startswith("nan_to_num"):  # An infinity becomes the dtype's largest number.
            has_infinity = any(np.isinf(array).any() for array in arrays_in(recipe.args))
            recipe = dataclasses.replace(recipe, is_of_dtype=has_infinity)
        is_in_place = self._name.endswith("_") or self._name == "setitem"
        rehearsal = Rehearsal(recipe, self._place, bool(traits.BOXES.search(self._name)))
        return rehearsal.performed(is_in_place, int(self._rng.integers(2**31)))

    def _check(self, rehearsal: Rehearsal) -> None:
        recipe, given, case = rehearsal.recipe, rehearsal.arguments, self._run.case
        dtypes = self._dtypes(rehearsal)
        every = {*(array.dtype for array in given.arrays), *dtypes}
        if case.dtype not in every:
            raise Unsupported(f"it has no {case.dtype} tensor")
        oracle = Oracle(
            None if recipe.is_of_dtype else rehearsal.reference,
            tuple(dtype.name for dtype in dtypes),
            in_place=tuple({given.keys[index] for index in rehearsal.written}),
            ref_backend=self._place.backend,
            any_ties=traits.may_order_ties_freely(self._name, recipe),
        )
        op = self._op._for(rehearsal.kernel, oracle, every)
        if traits.UNWRITTEN.fullmatch(self._name) or not any(a.size for a in rehearsal.results):
            return self._check_form(op, rehearsal, dtypes)
        has_reference = any(widened(dtype) != dtype for dtype in every) and not recipe.is_of_dtype
        expected = None
        if self._place.kind == "cpu" and not (has_reference or recipe.gradients):
            is_exact = not (rehearsal.is_random or any(map(is_inexact, every)))
            is_bitwise = bool(traits.BITWISE.fullmatch(self._name))
            expected = rehearsal.by_another_kernel(case, dtypes, is_bitwise) if is_exact else None
            if not expected:
                raise Uncompared(_ITSELF)
        with self._blaming_the_reference():
            if recipe.gradients:
                self._check_gradient(op, rehearsal)
            elif rehearsal.is_random:
                if not importlib.util.find_spec("scipy"):
                    raise Unsupported('a random operator needs "pytest-opverify[replay]"')
                op.check_random(*given.args, **given.attrs)
            else:
                stated = expected and (expected if expected[1:] else expected[0])
                op.check(*given.args, expect=stated, **given.attrs)

    @contextlib.contextmanager
    def _blaming_the_reference(self) -> Iterator[None]:
        """Nobody wrote this test, so nobody could mend it."""
        try:
            yield
        except UsageError as error:
            if isinstance(error, AssertionError):
                raise
            raise Uncompared(str(error).removeprefix(f"{self._run.case.title}: ")) from None
        if self._run.mendable:
            reason = self._run.mendable[0].partition(". ")[0]
            self._run.mendable.clear()
            raise Uncompared(reason)

    def _dtypes(self, rehearsal: Rehearsal) -> list[DType]:
        """Those of the CPU's results, or the recorded ones. Statistics may also be float32."""
        given, is_on_cpu = rehearsal.arguments, self._place.kind == "cpu"
        recorded = [result.dtype for result in self._call.results]
        recorded = recorded if len(recorded) == len(rehearsal.results) else []
        try:
            due = [array.dtype for array in arrays_of(rehearsal.on_cpu(self._run.case, given))]
        except Exception as error:
            # A call that has results was valid on the device that it was recorded on.
            if not (lack_in(error) or (self._call.results and not is_on_cpu)):
                raise Unsupported(f"the CPU refuses it ({reason_in(error)})") from None
            due = []
        if due and (is_on_cpu or (recorded in ([], due) and not any(map(is_half, due[1:])))):
            return due
        oracle = Oracle(in_place=tuple({given.keys[index] for index in rehearsal.written}))
        op = self._op._for(rehearsal.kernel, oracle, {array.dtype for array in given.arrays})
        found = [array.dtype for array in arrays_of(op(*given.args, **given.attrs))]
        due = due or recorded or found
        for index, own in enumerate(found[: len(due)]):
            is_statistic = index > 0 and own == np.float32 and is_half(due[index])
            if is_statistic or own in recorded[index : index + 1]:
                due[index] = own
        return due

    def _check_form(self, op: Op, rehearsal: Rehearsal, dtypes: list[DType]) -> None:
        given = rehearsal.arguments
        actual = [(a.dtype.name, a.shape) for a in arrays_of(op(*given.args, **given.attrs))]
        due = [(d.name, a.shape) for d, a in zip(dtypes, rehearsal.results, strict=True)]
        if actual != due:
            raise failure(f"{self._run.case.title}: the results are {actual}, expected {due}.")
        self._run.agreed([Match(0, 0, "", is_stated=True)])

    def _check_gradient(self, op: Op, rehearsal: Rehearsal) -> None:
        given, wanted = rehearsal.arguments, rehearsal.differentiable()
        if not wanted:
            raise Uncompared("the operator gives no gradient for these arguments")
        no_grad = {given.keys[index] for index in given.floating} - set(wanted)
        more = self._of_a_mask(op, rehearsal) if rehearsal.is_random else {}
        op = more.pop("op", op)
        try:
            op.check_grad(*given.args, no_grad=no_grad, **more, **given.attrs)
        except WrongPlaceError:
            raise
        except AssertionError:
            if self._call.is_gradient and not self._run.kernels.in_backward:
                try:
                    self._check(
                        self._rehearsed(dataclasses.replace(rehearsal.recipe, gradients=()))
                    )
                except AssertionError:  # Then so does the forward's own case.
                    pytest.skip(f"{NOT_REBUILT}its forward is wrong")
            raise

    def _of_a_mask(self, op: Op, rehearsal: Rehearsal) -> dict[str, Any]:
        """Dropout's gradient keeps and scales the very elements that its forward did."""
        given, kernel = rehearsal.arguments, rehearsal.kernel
        if self._name.rstrip("_") not in ("dropout", "rrelu"):
            raise Uncompared("the gradient of a random operator has no reference")
        seed = int(self._rng.integers(2**31))

        def seeded(function: Any, /, *args: Any, **attrs: Any) -> Any:
            self._place._seed(seed)
            own = functools.partial(kernel.adapt, function) if kernel.adapt else function
            return own(*args, **attrs)

        oracle = dataclasses.replace(op._oracle, ref=None)
        op = op._for(dataclasses.replace(kernel, adapt=seeded), oracle, ())
        x: Array = given.arrays[0]
        x[x == 0] = 1
        factor = op(*given.args, **given.attrs).astype(np.float64) / x.astype(np.float64)
        incoming: Any = self._rng.uniform(0.5, 1, x.shape)
        incoming = incoming.astype(x.dtype)
        return {"op": op, "grad_output": incoming, "expect": incoming.astype(np.float64) * factor}
