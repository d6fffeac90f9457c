"""Makes a call on the CPU before it is judged, to learn what kind of call it is.

The operator itself tells whether it takes the inputs, which of them it writes to, whether it draws
random numbers, and which dtypes its results have. So no table of operators is needed for that.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_opverify.checks.reference import quietly, widen
from pytest_opverify.core.arguments import Arguments, Key, arrays_of
from pytest_opverify.core.arrays import plain_copy, same_bits
from pytest_opverify.core.backend import Place
from pytest_opverify.core.case import Case, Kernel
from pytest_opverify.core.dtypes import Array, DType, widened
from pytest_opverify.core.errors import Unsupported, describe, lack_behind
from pytest_opverify.core.invoke import Invoker
from pytest_opverify.core.memory import free_memory, limited_to
from pytest_opverify.core.names import EAGER
from pytest_opverify.core.progress import doing
from pytest_opverify.core.recording import Recipe
from pytest_opverify.core.run import CaseRun
from pytest_opverify.core.trees import leaves, map_leaves
from pytest_opverify.replay.traits import is_box

__tracebackhide__ = True

# For each element of a call: the float64 copies that a check holds at once.
_BYTES, _BYTES_FOR_GRADIENT = 96, 400
_GIB = 2**30
_LONGEST_REASON = 300
_NO_MEMORY = re.compile("can't allocate memory|Fail to alloc memory")
_NO_KERNEL = re.compile(r"The kernel [^`]*`\w+` is not registered")
TOO_LARGE = "it is too large for this machine's free memory"


class TooLarge(Unsupported):
    """No other values would help."""


def _memory() -> float:
    """This process's share."""
    return (free_memory() or 4 * _GIB) / int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))


def require_memory(elements: int, is_gradient: bool) -> None:
    needed = elements * (_BYTES_FOR_GRADIENT if is_gradient else _BYTES)
    if needed > _GIB / 16 and needed > _memory():
        raise TooLarge(f"{TOO_LARGE}. Its check needs about {needed // _GIB + 1:,} GiB")


def results_of(
    function: Callable[..., Any],
    /,
    *args: Any,
    _kept: Collection[int] | None,
    _written: Sequence[int],
    **attrs: Any,
) -> Any:
    """The kept results, and the arguments at those positions, in which it has left the others."""

    # It uses nothing of ours, since `reproduce` copies it into a script.
    def flat(tree: Any) -> Any:
        is_branch = isinstance(tree, (list, tuple))
        return [leaf for item in tree for leaf in flat(item)] if is_branch else [tree]

    given, result = flat([*args, *attrs.values()]), function(*args, **attrs)
    results = [x for i, x in enumerate(flat(result)) if x is not None and i in (_kept or [i])]
    results += [given[i] for i in _written if not any(given[i] is other for other in results)]
    return results[0] if len(results) == 1 else results


@dataclass(frozen=True)
class Rehearsal:
    recipe: Recipe
    place: Place
    takes_boxes: bool = False
    results: list[Array] = dataclasses.field(default_factory=list)
    """In float64."""
    written: tuple[int, ...] = ()
    """The indices of the arrays that the call changes."""
    is_random: bool = False
    is_bare: bool = False
    """The function's own result is all that there is to judge."""

    @functools.cached_property
    def arguments(self) -> Arguments:
        return Arguments(self.recipe.args, self.recipe.attrs)

    @functools.cached_property
    def kernel(self) -> Kernel:
        written = (
            [] if self.recipe.gradients else [self.arguments.positions[i] for i in self.written]
        )
        adapt = functools.partial(results_of, _kept=self.recipe.outputs, _written=written)
        return Kernel(self.recipe.function, adapt=None if self.is_bare else adapt)

    def reference(self, /, *args: Any, **attrs: Any) -> Any:
        """The same call on the CPU, with each dtype widened."""
        args, attrs = map_leaves((args, attrs), self._for_reference)
        if self.takes_boxes:  # The error model turns signs, and such a box crashes a kernel.
            args, attrs = map_leaves((args, attrs), self._with_positive_boxes)
        function, adapt = self.recipe.function, self.kernel.adapt
        return adapt(function, *args, **attrs) if adapt else function(*args, **attrs)

    def _with_positive_boxes(self, leaf: Any) -> Any:
        is_tensor = self.place._backend.is_tensor(leaf)
        return abs(leaf) if is_tensor and is_box(leaf.shape) else leaf

    def _for_reference(self, leaf: Any) -> Any:
        return widened(leaf) if isinstance(leaf, np.dtype) else self._on_cpu(leaf)

    def _on_cpu(self, leaf: Any) -> Any:
        return self._cpu.native if type(leaf) is type(self.place.native) else leaf

    @functools.cached_property
    def _cpu(self) -> Place:
        return self.place._cpu()

    @contextlib.contextmanager
    def _aside(self, what: str) -> Iterator[None]:
        doing(what)
        with self.place._unwatched(), quietly(), limited_to(_memory()):
            yield

    def performed(self, is_in_place: bool, seed: int) -> Rehearsal:
        """Raises `Unsupported` if the CPU refuses the call."""
        backend: Any = self.place._backend
        wide = widen(self.arguments.with_arrays(map(plain_copy, self.arguments.arrays)))
        own: dict[str, Any] = {}

        def run(*args: Any, **attrs: Any) -> Any:
            self._cpu._seed(seed)
            untouched = backend.random_tensor(4, self._cpu)
            self._cpu._seed(seed)
            args, attrs = map_leaves((args, attrs), self._for_reference)
            values = leaves((args, attrs))
            own["tensors"] = [values[position] for position in self.arguments.positions]
            own["result"] = self.recipe.function(*args, **attrs)
            return own["result"], own["tensors"], untouched, backend.random_tensor(4, self._cpu)

        def of_tensors(*tensors: Any) -> Any:
            given = wide.with_arrays(tensors)
            return backend.bind_function(run, self._cpu, EAGER)(*given.args, **given.attrs)

        try:
            with self._aside("trying the call in float64 on the CPU"):
                copies = [array.copy() for array in wide.arrays]
                (result, after, *draws), _ = backend.run_reference(of_tensors, copies, None)
        except Exception as error:
            if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
                raise TooLarge(TOO_LARGE) from None
            raise Unsupported(f"the CPU refuses it in float64 ({reason_in(error)})") from None
        is_random, kept = not same_bits(*draws), self._kept(own["result"])
        results = arrays_of(self._kept(result))
        written = {i for i, array in enumerate(wide.arrays) if not same_bits(array, after[i])}
        if is_in_place and (is_random or not results):  # It may have changed nothing by chance.
            written.update(self.arguments.find(0))
        is_shown = [any(tensor is other for other in kept) for tensor in own["tensors"]]
        more = (
            [] if self.recipe.gradients else [after[i] for i in sorted(written) if not is_shown[i]]
        )
        if not (results or more) or any(array.dtype.kind in "OSU" for array in results):
            raise Unsupported("it gives no tensor and no number")
        require_memory(sum(a.size for a in (*wide.arrays, *results)), bool(self.recipe.gradients))
        is_bare = backend.is_tensor(own["result"]) and not more
        found = (results + more, tuple(sorted(written)), is_random, is_bare)
        return Rehearsal(self.recipe, self.place, self.takes_boxes, *found)

    @property
    def returns_its_input(self) -> bool:
        return any(
            same_bits(a.astype(widened(a.dtype)), self.results[0])
            for a in self.arguments.arrays[:1]
        )

    def differentiable(self) -> set[Key]:
        """Those of the recipe's `gradients` that the CPU gives one. It gives a label none."""
        backend: Any = self.place._backend
        given = self.arguments
        wanted = [index for index in given.floating if given.keys[index] in self.recipe.gradients]
        reference = backend.bind_function(self.reference, self._cpu, EAGER)
        found: set[Key] = set()

        def run(*tensors: Any) -> None:
            def forward(*inputs: Any) -> list[Any]:
                own = {i: x * 1 for i, x in zip(wanted, inputs, strict=True)}  # It may be in place.
                call = given.with_arrays(own.get(i, tensor) for i, tensor in enumerate(tensors))
                return leaves(reference(*call.args, **call.attrs))

            inputs = [tensors[index] for index in wanted]
            gradients = backend.differentiate(forward, inputs, forward(*inputs), self._cpu)
            found.update(
                given.keys[i] for i, x in zip(wanted, gradients, strict=True) if x is not None
            )

        try:
            with self._aside("trying the gradient in float64 on the CPU"):
                backend.run_reference(run, widen(given).arrays, None)
        except Exception as error:
            raise Unsupported(
                f"the CPU refuses its gradient in float64 ({reason_in(error)})"
            ) from None
        return found

    def _kept(self, result: Any) -> list[Any]:
        return leaves(results_of(lambda: result, _kept=self.recipe.outputs, _written=()))

    def on_cpu(self, case: Case, arguments: Arguments) -> Any:
        """The kernel's result there, in the arguments' own dtypes."""
        spare = CaseRun(dataclasses.replace(case, kernel=self.kernel), self.place)
        given = arguments.mapped(self._on_cpu)
        given = given.with_arrays(map(plain_copy, given.arrays))
        with self._aside("trying the call on the CPU"):
            return Invoker(spare, EAGER).on_cpu(EAGER)(*given.args, **given.attrs)

    def by_another_kernel(self, case: Case, due: Sequence[DType], is_bitwise: bool) -> list[Array]:
        """For a call of integers, what the float64 kernel makes of the same numbers.

        For a bitwise one it is that of other integers. Empty where that kernel refuses them, or
        does something else, as in a division.
        """
        given = self.arguments
        if any(type(x) is float and not x.is_integer() for x in leaves((given.args, given.attrs))):
            return []
        other: DType = np.dtype("int32" if case.dtype == np.int64 else "int64")
        other = other if is_bitwise else np.dtype("float64")

        def moved(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray):
                return leaf.astype(other) if leaf.dtype == case.dtype else leaf
            return other if isinstance(leaf, np.dtype) else leaf

        twins = [given.mapped(moved)]
        if given.arrays:  # The later ones may be indices.
            twins.append(given.replacing(0, moved(given.arrays[0])))
        else:
            twins.append(dataclasses.replace(given, attrs=given.attrs | {"dtype": other}))
        for twin in twins:
            with contextlib.suppress(Exception):
                found = arrays_of(self.on_cpu(case, twin))
                if is_bitwise:
                    pairs = zip(found, due, strict=True)
                    return [(a & 1 if dtype == np.bool_ else a).astype(dtype) for a, dtype in pairs]
                exact = [array.astype(dtype) for array, dtype in zip(found, due, strict=True)]
                fits = (
                    ((a == b) & (abs(a) < 2**53)).all() for a, b in zip(found, exact, strict=True)
                )
                if all(fits) and any(a.dtype == other for a in (*twin.arrays, *found)):
                    return exact
        return []


def lack_in(error: Exception) -> str:
    """What the place has no kernel for, if the error says so."""
    found = _NO_KERNEL.search(str(error))
    return found[0] if found else lack_behind(error)


def reason_in(error: Exception) -> str:
    """Without the place in the framework's source, which Paddle adds."""
    text = describe(error).rpartition("Error Message Summary: ")[2].strip("- ")
    return text.partition(" [Hint")[0].partition(" (at ")[0][:_LONGEST_REASON].rstrip(". ")
