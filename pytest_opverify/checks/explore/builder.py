"""`op.explore_from`: samples that the test's own function builds from its parameters.

The function knows the structure, so nothing is inferred and no value that it made is changed. Its
data depend only on the seed, the parameters and the number of the draw. So a failure is reproduced
by the same call with those parameters.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pytest_opverify.checks.explore.example import Example, TooLarge
from pytest_opverify.checks.explore.samples import Recipe, Sample
from pytest_opverify.checks.explore.sizes import MOST_ELEMENTS, Sizes
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.data import Gen
from pytest_opverify.core.errors import UsageError, describe, type_name

__tracebackhide__ = True

DRAWS = 6
"""Of one set of parameters. A structure that is random differs between them."""
OPTIONS = ("skip", "only", "budget", "backward")
"""Those of `op.explore` that a builder can have no use for, unless it has such a parameter."""
_MOST_COMBINATIONS = 32


class Builder:
    def __init__(
        self,
        build: Callable[..., Any],
        choices: Mapping[str, Any],
        gen_for: Callable[[str], Gen],
        prepare: Callable[[tuple[Any, ...], dict[str, Any]], Arguments],
    ) -> None:
        """`gen_for` makes a generator from a key, and `prepare` a call from its arguments."""
        self._build, self._gen_for, self._prepare = build, gen_for, prepare
        self.name = getattr(build, "__name__", "")
        self.name = self.name if self.name.isidentifier() else "build"
        defaults = _parameters(build)
        self.options = {k: v for k, v in choices.items() if k in OPTIONS and k not in defaults}
        for name in choices.keys() - defaults.keys() - self.options.keys():
            raise UsageError(
                f"op.explore_from: {self.name} has no parameter {name!r}. "
                f"After `gen` it has: {', '.join(defaults) or 'none'}."
            )
        self.choices = {k: _listed(k, v) for k, v in choices.items() if k in defaults}
        for name, default in defaults.items():
            if default is inspect.Parameter.empty and name not in choices:
                raise UsageError(
                    f"op.explore_from: the parameter {name!r} of {self.name} has no default. "
                    f"Give it one, or list its values, as in {name}=[1, 2]."
                )
        ranges = {k: v for k, v in self.choices.items() if isinstance(v, range)}
        self.choices = {k: v for k, v in self.choices.items() if k not in ranges}
        self.lengths: dict[str, range | None] = {
            name: ranges.get(name)
            for name, default in reversed(defaults.items())
            if name in ranges or (type(default) is int and name not in self.choices)
        }
        """With the values that each may take, if it is not any. The last parameter comes first."""
        self.base = {
            name: default if _is_among(default, own) else own[0]
            for name, default in defaults.items()
            if (own := {**self.choices, **ranges}.get(name, [default] * (name in self.lengths)))
        }
        """The parameters that vary, at their defaults."""

    def sample(self, family: str, parameters: Mapping[str, Any], draw: int = 0) -> Sample:
        recipe = Recipe(parameters, draw)
        # By position, since the text of a function or of an object may hold its address.
        key = [v if isinstance(v, (int, float, str)) else None for v in parameters.values()]
        try:
            made = self._build(self._gen_for(f"{key}{draw}"), **parameters)
        except MemoryError:
            raise TooLarge from None
        except Exception as error:
            raise UsageError(self.fault(recipe, f"raised {describe(error)}")) from error
        if not isinstance(made, (tuple, Mapping, np.ndarray)):
            raise UsageError(
                f"op.explore_from: {self.name} returns a tuple of arguments, or a dict of them by "
                f"name, not a {type_name(made)}."
            )
        if isinstance(made, Mapping):
            return Sample(family, self._prepare((), dict(made)), recipe=recipe)
        args = made if isinstance(made, tuple) else (made,)
        return Sample(family, self._prepare(args, {}), recipe=recipe)

    def fault(self, recipe: Recipe, what: str) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in recipe.parameters.items())
        name = next(iter(self.lengths), "")
        way_out = f", or say which values are valid, as in {name}=range(8, 1000, 8)" if name else ""
        return (
            f"op.explore_from: {self.name}({given}) {what}. This is a fault of the test, and no "
            f"verdict on the kernel. Mend {self.name}{way_out}."
        )

    def nearest(self, name: str, length: int) -> int:
        own = self.lengths[name]
        if own is None:
            return length
        return own[min(max(round((length - own.start) / own.step), 0), len(own) - 1)]

    @functools.cached_property
    def _combinations(self) -> list[dict[str, Any]]:
        """Each one of the choices, or if those are too many, each choice in some."""
        lists, rng = self.choices.values(), np.random.default_rng(0)
        rows: Iterable[Sequence[Any]] = itertools.product(*lists)
        if math.prod(map(len, lists)) > _MOST_COMBINATIONS:
            count = max(_MOST_COMBINATIONS, *map(len, lists))
            columns = (
                [own[i % len(own)] for i in rng.permutation(count).tolist()] for own in lists
            )
            rows = zip(*columns, strict=True)
        return [dict(zip(self.choices, row, strict=True)) for row in rows]

    def of_choices(self) -> Iterator[Sample]:
        """Each draw at the defaults, and the choices."""
        yield from (self.sample("blocks", self.base, draw) for draw in range(1, DRAWS))
        for chosen in self._combinations if self._combinations[1:] else ():
            yield self.sample("blocks", self.base | chosen)

    def sizes(self, example: Example, least: int, is_random: bool = True) -> Sizes:
        """Each sample of other lengths also has the next choices, and another draw."""
        most = max(4 * MOST_ELEMENTS, *(4 * array.size for array in example.arguments.arrays))
        turns = deque(self._combinations)
        too_large: list[tuple[Sequence[int], float]] = []

        def make(lengths: Sequence[int], most: float) -> Sample | None:
            # Only building a call shows its size, so none is built that exceeds one of those.
            if any(most <= room and all(map(operator.ge, lengths, own)) for own, room in too_large):
                raise TooLarge
            pairs = zip(self.lengths, lengths, strict=True)
            parameters = self.base | turns[0] | {name: self.nearest(name, n) for name, n in pairs}
            draw = int(example.rng.integers(DRAWS)) if is_random else 0
            try:
                sample = self.sample("blocks", parameters, draw)
            except UsageError:
                if 0 not in lengths:
                    raise
                return None  # Few are written for a length of zero.
            if (size := max(array.size for array in sample.arguments.arrays)) > most:
                too_large.append((lengths, size - 1))
                raise TooLarge
            turns.rotate()
            return sample if 0 not in lengths or example.accepts(sample.arguments) else None

        lengths = [self.base[name] for name in self.lengths]
        return Sizes(example, lengths, [least] * len(lengths), range(len(lengths)), make, most)

    def like(self, sample: Sample, parameters: Mapping[str, Any], draw: int) -> Sample:
        made = self.sample(sample.family, parameters, draw)
        return dataclasses.replace(sample, arguments=made.arguments, recipe=made.recipe)


def _parameters(build: Callable[..., Any]) -> dict[str, Any]:
    """The defaults of those after `gen`."""
    try:
        _, *others = inspect.signature(build).parameters.values()
    except (TypeError, ValueError):
        raise UsageError(
            "op.explore_from takes a function of `gen` and of parameters with defaults, which "
            f"returns the arguments of a call, not {build!r}."
        ) from None
    return {p.name: p.default for p in others if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def _listed(name: str, value: Any) -> Sequence[Any]:
    if isinstance(value, (set, frozenset, np.ndarray, Iterator)):
        value = sorted(value, key=repr) if isinstance(value, (set, frozenset)) else list(value)
    own = value if isinstance(value, (list, tuple, range)) else [value]
    if not len(own):
        raise UsageError(f"op.explore_from: {name} lists no value.")
    return own


def _is_among(value: Any, choices: Sequence[Any]) -> bool:
    if isinstance(choices, range):
        return type(value) is int and value in choices
    return isinstance(value, (int, float, str, tuple, type(None))) and any(
        type(choice) is type(value) and choice == value for choice in choices
    )
