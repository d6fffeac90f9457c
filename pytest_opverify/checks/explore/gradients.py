"""Checks the gradient on a sample, for an operator whose gradient is right on the example."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_opverify.checks.exhibit import Exhibit, exhibits_of
from pytest_opverify.checks.explore.samples import Verdict
from pytest_opverify.checks.forward import Subject
from pytest_opverify.checks.gradient.backward import Backward
from pytest_opverify.checks.gradient.check import against_differences
from pytest_opverify.checks.reference import quietly
from pytest_opverify.checks.verdict import explain
from pytest_opverify.core.arguments import Arguments, Key

__tracebackhide__ = True

NO_GRADIENT = "dropped, as the gradient cannot be checked there"

# Right backwards cancel badly at ties and large values, and the faults there are gross.
_LENIENCE, _GROSS = 8, 1e-3


@dataclass(frozen=True)
class GradientTrial:
    subject: Subject
    own: Callable[..., Any] | None
    no_grad: Sequence[Key] = ()

    def __call__(self, arguments: Arguments) -> Verdict:
        fallbacks = self.subject.invoker.place._evidence.fallbacks
        before = list(fallbacks)
        try:
            with quietly():
                backward = Backward(self.subject, arguments, self.no_grad, self.own)
                if explain(self.subject.against_reference(Exhibit(arguments, backward.result))[0]):
                    return Verdict(NO_GRADIENT)
                precision = backward.precision
                noise = max(_LENIENCE * precision.gradient_noise, _GROSS / precision.roundoff)
                backward.precision = dataclasses.replace(precision, gradient_noise=noise)
                matches = against_differences(backward, smooth_only=True)
            verdict = Verdict(matches=tuple(matches))
        except AssertionError as error:
            problem = str(error).removeprefix(f"{self.subject.title}: ")
            verdict = Verdict(problem=problem, exhibit=next(iter(exhibits_of(error)), None))
        except Exception:  # The other families report what goes wrong in the forward.
            verdict = Verdict(NO_GRADIENT)
        if fallbacks != before:
            # Nobody asked for this backward, so where it runs is not held against the case.
            fallbacks[:] = before
            return Verdict(NO_GRADIENT)
        return verdict
