"""Places, modes, numbers and lists, as people spell them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytest_opverify.core.errors import UsageError

STANDARD_KINDS = ("cpu", "gpu", "xpu")
EAGER = "eager"
COMPILED = "compiled"
ALL_MODES = ALL_BACKENDS = "all"
GRADIENT_SUFFIX = "_grad"
"""Makes the name of a kernel that of its gradient."""
ANY_DTYPE = "any"
"""In a registry that lists a kernel, and not its dtypes."""
FORWARD, EDGE_CASES, BACKWARD = ASPECTS = ("forward", "edge cases", "gradient")
SUPPORTED, PARTIAL, INCORRECT, LACKING = "supported", "partial", "wrong", "not implemented"
"""What the support table says of each aspect."""
GRADIENT_FAMILIES = ("gradients", "second-backward")
"""Those of `op.explore` that run the backward."""
ERRORS = ("values", "shape", "dtype", "gradient", "behaviour", "fallback", "crash", "timeout")
RAISED = "raised "
"""The kinds of error. That of an exception is this word and the name of its class."""
WIDE, HUGE = "wide", "huge"
"""What `explore=` adds to the samples of `op.explore`."""

# faulthandler takes no longer one on every system.
_LONGEST_TIMEOUT = 2_000_000
_KIND_ALIASES = {"cuda": "gpu", "cpuplace": "cpu", "cudaplace": "gpu", "xpuplace": "xpu"}
_MODE_ALIASES = {"dygraph": EAGER, "dynamic": EAGER}
_PLACE = re.compile(r"([a-z]\w*)(?::([0-9]+))?", re.ASCII)


@dataclass(frozen=True)
class PlaceName:
    """A kind of place and, if one was asked for, a device of that kind."""

    kind: str
    index: int | None = None

    def __str__(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"

    def meet(self, other: PlaceName) -> PlaceName | None:
        """The place that both names describe, if there is one."""
        if self.kind != other.kind:
            return None
        if self.index is None:
            return other
        return self if other.index in (None, self.index) else None


class Device(NamedTuple):
    """The hardware behind a place of one backend."""

    place: str
    name: str
    backend: str
    version: str


def title_of(operator: str, backend: str, place: str, redirect: str, dtype: str, mode: str) -> str:
    """How the failure of a case begins."""
    place += f" (redirected to {redirect})" if redirect else ""
    return ", ".join(
        filter(None, (f"{operator} on {backend} {place}", dtype, "" if mode == EAGER else mode))
    )


def parse_place(value: object) -> PlaceName:
    match = _PLACE.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if match is None:
        raise UsageError(
            f"{value!r} is not a place. Write a kind ({', '.join(STANDARD_KINDS)}) as a string, "
            "with a device index if you need one, as in 'gpu:1'."
        )
    kind, index = match.groups()
    return PlaceName(_KIND_ALIASES.get(kind, kind), None if index is None else int(index))


def parse_mode(value: object) -> str:
    mode = parse_word(value)
    return _MODE_ALIASES.get(mode, mode)


def parse_word(value: object) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{value!r} is not a name. Write it as a string.")
    return value.strip().lower()


def parse_words(option: str, value: object, choices: tuple[str, ...]) -> frozenset[str]:
    """One or several of `choices`."""
    words = [item.strip().lower() if isinstance(item, str) else item for item in listed(value)]
    for word in words:
        if word not in choices:
            raise UsageError(f"{option} takes {' or '.join(map(repr, choices))}, not {word!r}.")
    return frozenset(words)


def parse_explore(option: str, value: object) -> frozenset[str]:
    """`default` adds nothing. With it, a flag can override an ini key."""
    return parse_words(option, value, (WIDE, HUGE, "default")) - {"default"}


def parse_percent(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent <= 100:
        raise UsageError(f"write a percentage from 0 to 100, not {text!r}")
    return percent


def parse_seconds(text: object) -> float:
    try:
        seconds = float(str(text))
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise UsageError(f"write a number of seconds, or 0 for no limit, not {text!r}")
    return min(seconds, _LONGEST_TIMEOUT)


def parse_seed(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise UsageError(f"the seed is a whole number, 0 or more, not {text!r}")
    return int(text)


def parse_count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 7 and int(text)):
        raise UsageError(f"write a whole number from 1 to 999999, not {text!r}")
    return int(text)


def operator_names(labels: Iterable[str]) -> set[str]:
    """The values of `--op-name` that select operators of these labels."""
    whole = {label.lower() for label in labels}
    return whole | {re.split(r"[.:]", label)[-1] for label in whole}


def listed(value: object) -> list[Any]:
    """One value, a collection of values or comma-separated text, as a flat list."""
    if isinstance(value, str):
        return value.replace(",", " ").split()
    if isinstance(value, Set):
        # Set order differs between xdist workers, which must collect the same cases.
        return listed(sorted(value, key=str))
    if isinstance(value, Iterable) and not isinstance(value, (type, bytes, Mapping)):
        return [item for part in value for item in listed(part)]
    return [value]
