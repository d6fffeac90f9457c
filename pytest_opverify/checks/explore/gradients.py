"""Checks the gradient at one sample, more leniently than `op.check_grad` does."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pytest_opverify.checks.explore.options import Options
from pytest_opverify.checks.explore.samples import (
    Sample,
    SampleResult,
    failing,
    raising,
)
from pytest_opverify.checks.failure import Exhibit, exhibits_of, explain
from pytest_opverify.checks.forward import Subject
from pytest_opverify.checks.gradient.backward import Backward
from pytest_opverify.checks.gradient.check import against_reference
from pytest_opverify.checks.gradient.second import second_order
from pytest_opverify.checks.reference import quietly
from pytest_opverify.core.arrays import lay_out
from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.errors import Unsupported
from pytest_opverify.core.evidence import is_disagreement
from pytest_opverify.core.names import LACKING

__tracebackhide__ = True


NO_GRADIENT = "dropped, as the gradient cannot be checked there"

# Right backwards cancel badly at ties and large values, and the faults there are gross.
_LENIENCE, _GROSS = 8, 1e-3


class _Raised(Exception):
    """Its cause came from the backward, and not from the forward or the reference."""


class _Watched(Backward):
    gives_none = False
    is_second = False
    """Another backward has gone through the same graph before."""

    def run(self, incoming: Sequence[Array], layout: str) -> list[Array | None]:
        try:
            gradients = super().run(incoming, layout)
        except Exception as error:
            if isinstance(error, Unsupported) or is_disagreement(error):
                raise
            raise _Raised from error
        self.gives_none = all(gradient is None for gradient in gradients)
        return gradients

    def forward_of(
        self, function: Any, args: tuple[Any, ...], attrs: dict[str, Any], sources: Sequence[int]
    ) -> tuple[Callable[..., list[Any]], list[Any]]:
        forward, inputs = super().forward_of(function, args, attrs, sources)
        backend: Any = self.place._backend

        def with_a_backward(*inputs: Any) -> list[Any]:
            outputs = forward(*inputs)
            seeds = [backend.to_tensor(np.ones_like(o), self.place) for o in self.outputs]
            try:  # One inside another keeps the graph.
                backend.differentiate(lambda *_: outputs, list(inputs), seeds, self.place)
            except Exception as error:
                raise Unsupported("the graph cannot be kept") from error
            return outputs

        return with_a_backward if self.is_second else forward, inputs


def gradient_at(subject: Subject, options: Options, sample: Sample) -> SampleResult:
    """For an operator whose gradient is right on the example."""
    arguments, backward = sample.arguments, None
    views = {index: lay_out(arguments.arrays[index], sample.layout) for index in sample.viewed}
    fallbacks = subject.run.fallbacks
    before = list(fallbacks)
    try:
        with quietly():
            no_grad = (*options.no_grad, *sample.frozen)
            backward = _Watched(subject, arguments, no_grad, options.backward, views)
            backward.is_second = sample.family == "second-backward" and sample.order == 1
            call = Exhibit(arguments, backward.result)
            if explain(subject.against_reference(call)[0]):
                return SampleResult(NO_GRADIENT)
            matches = against_reference(_lenient(backward), call.expected, smooth_only=True)
            if sample.order == 2:
                second = _lenient(second_order(backward, call.expected, None))
                against_reference(second, None, smooth_only=True)
        verdict = SampleResult(matches=tuple(matches))
    except _Raised as error:
        verdict = raising("the backward", error.__cause__ or error)
        verdict = dataclasses.replace(verdict, exhibit=next(iter(exhibits_of(error)), None))
    except AssertionError as error:
        is_absent = backward is not None and backward.gives_none
        verdict = failed_with(subject, error, AssertionError if is_absent else None)
    except Exception:  # The other families report what goes wrong in the forward.
        verdict = SampleResult(NO_GRADIENT)
    if fallbacks != before:
        # Nobody asked for this backward, so where it runs is not held against the case.
        fallbacks[:] = before
        return SampleResult(LACKING if subject.invoker.case.may_lack else NO_GRADIENT)
    return verdict


def _lenient(backward: Backward) -> Backward:
    precision = backward.precision
    noise = max(_LENIENCE * precision.gradient_noise, _GROSS / precision.roundoff)
    backward.precision = dataclasses.replace(precision, gradient_noise=noise)
    return backward


def failed_with(
    subject: Subject, error: AssertionError, raised: type[BaseException] | None = None
) -> SampleResult:
    problem = str(error).removeprefix(subject.title).lstrip(",: ")
    return failing(problem, error, raised)
