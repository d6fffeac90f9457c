"""Checks the gradient on a sample, for an operator whose gradient is right on the example."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_opverify.checks.exhibit import Exhibit, exhibits_of
from pytest_opverify.checks.explore.samples import Sample, Verdict, raising
from pytest_opverify.checks.forward import Subject
from pytest_opverify.checks.gradient.backward import Backward
from pytest_opverify.checks.gradient.check import against_differences
from pytest_opverify.checks.reference import quietly
from pytest_opverify.checks.verdict import explain
from pytest_opverify.core.arguments import Key
from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.errors import Unsupported
from pytest_opverify.core.escapes import is_disagreement
from pytest_opverify.core.views import lay_out

__tracebackhide__ = True

NO_GRADIENT = "dropped, as the gradient cannot be checked there"

# Right backwards cancel badly at ties and large values, and the faults there are gross.
_LENIENCE, _GROSS = 8, 1e-3


class _Raised(Exception):
    """Its cause came from the backward, and not from the forward or the reference."""


class _Watched(Backward):
    gives_none = False

    def run(self, incoming: Sequence[Array], layout: str) -> list[Array | None]:
        try:
            gradients = super().run(incoming, layout)
        except Exception as error:
            if isinstance(error, Unsupported) or is_disagreement(error):
                raise
            raise _Raised from error
        self.gives_none = all(gradient is None for gradient in gradients)
        return gradients


@dataclass(frozen=True)
class GradientTrial:
    subject: Subject
    own: Callable[..., Any] | None
    no_grad: Sequence[Key] = ()

    def __call__(self, sample: Sample) -> Verdict:
        arguments, backward = sample.arguments, None
        views = {index: lay_out(arguments.arrays[index], sample.layout) for index in sample.viewed}
        fallbacks = self.subject.run.fallbacks
        before = list(fallbacks)
        try:
            with quietly():
                backward = _Watched(self.subject, arguments, self.no_grad, self.own, views)
                if explain(self.subject.against_reference(Exhibit(arguments, backward.result))[0]):
                    return Verdict(NO_GRADIENT)
                precision = backward.precision
                noise = max(_LENIENCE * precision.gradient_noise, _GROSS / precision.roundoff)
                backward.precision = dataclasses.replace(precision, gradient_noise=noise)
                matches = against_differences(backward, smooth_only=True)
            verdict = Verdict(matches=tuple(matches))
        except _Raised as error:
            verdict = raising("the backward", error.__cause__ or error)
        except AssertionError as error:
            problem = str(error).removeprefix(f"{self.subject.title}: ")
            exhibit = next(iter(exhibits_of(error)), None)
            is_absent = backward is not None and backward.gives_none
            verdict = Verdict(problem=problem, raised=is_absent, exhibit=exhibit)
        except Exception:  # The other families report what goes wrong in the forward.
            verdict = Verdict(NO_GRADIENT)
        if fallbacks != before:
            # Nobody asked for this backward, so where it runs is not held against the case.
            fallbacks[:] = before
            return Verdict(NO_GRADIENT)
        return verdict
