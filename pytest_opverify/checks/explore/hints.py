"""Remarks that show the pattern behind a failure, which its shrunk sample hides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_opverify.checks.compare import ValueMismatch
from pytest_opverify.checks.explore.example import Example
from pytest_opverify.checks.explore.options import GROUPS
from pytest_opverify.checks.explore.samples import Sample
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.dtypes import Array, kind_of, poison

# With other values, a wrong NaN is more likely one that the kernel made.
_ORDINARY = ("example", *GROUPS["sizes"], "repeats")


def lengths(example: Example, failed: Sequence[Sample], passed: Sequence[Sample]) -> Iterator[str]:
    """For each group of axes along which a sample failed."""

    def listed(samples: Sequence[Sample], group: int) -> str:
        own = {example.axes.lengths(s.arguments)[group] for s in samples if s.grows == group}
        return ", ".join(map(str, sorted(own)))

    for group, ((index, axis), *_) in enumerate(example.axes.groups):
        if failing := listed(failed, group):
            yield f"axis {axis} of {example.arguments.name(index)} fails at length {failing}"
            yield f"  and passes at {listed(passed, group) or 'none that was tried'}"


def unwritten(
    example: Example, sample: Sample, given: Arguments, found: Sequence[ValueMismatch]
) -> str:
    """A line for wrong values that were in the output's memory before the call, if any."""
    for mismatch in found:
        actual = mismatch.pair.actual
        if kind_of(actual.dtype) in ("bool", "other"):  # Half of all wrong booleans would match.
            continue
        for index in example.buffers:
            if _holds(mismatch, given.arrays[index]):
                fault = "never written" + ", or read first" * (index in sample.poisoned)
                return f"\n{given.name(index)} held this before the call: it was probably {fault}."
        is_fresh = sample.family in _ORDINARY and not example.reference.in_place
        if is_fresh and _holds(mismatch, poison(actual.shape, actual.dtype)):
            return "\nop.explore puts this value in free memory: it was probably never written."
    return ""


def _holds(mismatch: ValueMismatch, before: Array) -> bool:
    """Bit for bit, since the NaN that arithmetic makes often has another sign than ours."""
    actual = mismatch.pair.actual
    return before.shape == actual.shape and all(
        actual[element.index].tobytes() == before[element.index].tobytes()
        for element in mismatch.worst
    )
