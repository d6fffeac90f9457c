"""Kernels that remember an earlier call, and arguments and results that share their memory.

A program updates its weights in place, keeps a result while it calls the kernel again, and passes
one tensor twice. A check that makes new tensors for each call would never do any of that.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pytest_opverify.checks.explore.axes import with_argument
from pytest_opverify.checks.explore.example import Example
from pytest_opverify.checks.explore.samples import MOST_SINGLED_OUT, Sample, Shared
from pytest_opverify.checks.reference import written
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import OFFSET, lay_out, same_bits
from pytest_opverify.core.backend import Place
from pytest_opverify.core.errors import Unsupported
from pytest_opverify.core.trees import leaves

__tracebackhide__ = True

# Each is lost when a number is rounded to fewer digits, and shows in a result of some precision.
_NUDGES = (2**-14, 2**-9, 2**-8, 2**-5, 2**-4)

Function = Callable[..., Any]


def updates(example: Example, call: Arguments) -> Iterator[Sample]:
    """Other values in the tensors of an earlier call, and one tensor for two inputs."""
    # Each alone too, since a cache may be keyed by the address of one and the values of another.
    every = [index for index in example.data if call.arrays[index].size]
    for indices in filter(None, (*([i] for i in every[:MOST_SINGLED_OUT] if every[1:]), every)):
        made = refreshed(example, call, indices)
        if example.completed(made) is made:
            yield Sample("state", made, earlier=call)
    unwritten = [index for index in every if index not in example.reference.in_place]
    for pair in _alike(call, unwritten, unwritten)[:MOST_SINGLED_OUT]:
        yield from _sharing(example, "state", call, Shared(*pair))


def refreshed(example: Example, call: Arguments, indices: Sequence[int] = ()) -> Arguments:
    """With other values in those arrays, by default in all that may have any."""
    arrays, indices = enumerate(call.arrays), indices or example.data
    return call.with_arrays(example.fresh(i, a.shape) if i in indices else a for i, a in arrays)


def moved_to(example: Example, sample: Sample, call: Arguments) -> Sample | None:
    """`sample` on other arrays, which relate to each other and to an earlier call as its own do."""
    if sample.shared:
        first, second = (call.arrays[index].shape for index in sample.shared[:2])
        found = _sharing(example, sample.family, call, sample.shared) if first == second else ()
        return next((replace(sample, arguments=own.arguments) for own in found), None)
    earlier = sample.earlier
    if earlier:
        earlier = earlier.with_arrays(call.arrays) if sample.kind else refreshed(example, call)
    return replace(sample, arguments=call, earlier=earlier)


def nudges(example: Example) -> Iterator[Sample]:
    """Each floating attribute a little smaller, for a cache that is keyed by its first digits."""
    call = example.arguments
    for key, value in call.items:
        for share in _NUDGES if type(value) is float and np.isfinite(value) else ():
            made = with_argument(call, key, float(np.float32(value * (1 - share))))
            if not example.gives(made) and example.completed(made) is made:
                yield Sample("state", made, earlier=call, kind=f"{key} {share}")


def _alike(call: Arguments, firsts: Sequence[int], seconds: Sequence[int]) -> list[tuple[int, int]]:
    forms = [(array.shape, array.dtype) for array in call.arrays]
    pairs = ((a, b) for a in firsts for b in seconds if a != b and forms[a] == forms[b])
    return [(a, b) for a, b in pairs if a < b or not (a in seconds and b in firsts)]


def aliases(example: Example, call: Arguments) -> Iterator[Sample]:
    """An argument that is written to shares its memory with one that is read."""
    written = example.reference.in_place
    read = [index for index in example.data if index not in written]
    for first, second in _alike(call, read, [*example.buffers, *set(written) & {*example.data}]):
        for shared in (Shared(first, second), Shared(first, second, 1), Shared(second, first, 1)):
            for sample in _sharing(example, "aliases", call, shared):
                yield replace(sample, kind=str(shared))


def _sharing(example: Example, family: str, call: Arguments, shared: Shared) -> Iterator[Sample]:
    first, second = call.arrays[shared.first], call.arrays[shared.second]
    memory = np.concatenate([first.reshape(-1), second.reshape(-1)[: shared.shift]])
    made = call.replacing(shared.second, memory[shared.shift :].reshape(first.shape))
    if first.size and example.keeps_form(made) and example.completed(made) is made:
        yield Sample(family, made, shared=shared)


@dataclass(frozen=True)
class Calls:
    """Makes functions on tensors that call the kernel in those ways, and return one result."""

    kernel: Function
    place: Place
    in_place: Sequence[int]

    def _tensors(self, call: Arguments) -> list[Any]:
        return [self.place._backend.to_tensor(array, self.place) for array in call.arrays]

    def _call(self, call: Arguments, tensors: Sequence[Any]) -> Any:
        given = call.with_arrays(tensors)
        result = self.kernel(*given.args, **given.attrs)
        return written(tensors, self.in_place) if result is None else result

    def _update(self, tensors: Sequence[Any], old: Arguments, new: Arguments) -> None:
        try:
            with self.place._unwatched():
                for index, source in enumerate(self._tensors(new)):
                    if index in self.in_place or not same_bits(
                        old.arrays[index], new.arrays[index]
                    ):
                        tensors[index][...] = source
        except Exception:
            raise Unsupported("its tensors cannot be updated in place") from None

    def after(self, earlier: Arguments, call: Arguments) -> Function:
        """The result of `call`, in the tensors that `earlier` was made with."""

        def run(*args: Any, **attrs: Any) -> Any:
            values = leaves((args, attrs))
            tensors = [values[position] for position in call.positions]
            self._update(tensors, call, earlier)
            self._call(earlier, tensors)
            self._update(tensors, earlier, call)
            return self._call(call, tensors)

        return run

    def before(self, call: Arguments, later: Arguments, reuses: bool) -> Function:
        """The result of `call` as it is after `later`, which `reuses` its tensors or not."""

        def run(*args: Any, **attrs: Any) -> Any:
            result = self._call(call, tensors := self._tensors(call))
            if reuses:
                self._update(tensors, call, later)
            with contextlib.suppress(Exception):  # That call is not the one to judge.
                self._call(later, tensors if reuses else self._tensors(later))
            return result

        return run

    def sharing(self, call: Arguments, shared: Shared) -> Function:
        def run(*args: Any, **attrs: Any) -> Any:
            backend, tensors = self.place._backend, self._tensors(call)
            first, second = call.arrays[shared.first], call.arrays[shared.second]
            tensors[shared.second] = tensors[shared.first]
            if shared.shift:
                view = lay_out(first, OFFSET)
                view.buffer[view.offset + shared.shift :][: second.size] = second.reshape(-1)
                flat = backend.to_tensor(view.buffer, self.place)
                for index, shift in ((shared.first, 0), (shared.second, shared.shift)):
                    start = view.offset + shift
                    tensors[index] = backend.view(flat, view.shape, view.strides, start, self.place)
                    if tensors[index] is None:
                        raise Unsupported(f"{self.place.backend} has no strided views there")
            return self._call(call, tensors)

        return run
