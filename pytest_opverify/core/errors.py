"""The errors that we raise, and the wording and layout that messages share."""

from __future__ import annotations

import argparse
import difflib
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

# A longer list hides the answer instead of giving it.
_MOST_CHOICES_SHOWN = 50
_LONGEST_NAME = 200


class UsageError(ValueError):
    """The test or the command line asks for something impossible. The kernel is not at fault."""


class Unwritten(AssertionError):
    """A variable exists, and no kernel has given it a value."""


class ReferenceFault(UsageError):
    """The reference is broken, so there is no verdict on the kernel."""


class OutputCountFault(ReferenceFault, AssertionError):
    """The reference and the operator give different numbers of outputs."""


class Unsupported(Exception):
    """The check cannot be made here. Neither test nor kernel is at fault, and nothing passes."""


class Mendable(Unsupported):
    """The check cannot be made, and the test's author can change that. The text says how."""


class WeakTestWarning(UserWarning):
    """A test passed, but would have passed for a wrong kernel too."""


class WrongPlaceError(AssertionError):
    """The work did not happen on the place that the case's id names."""

    lack = ""
    """What the place has no kernel for, if that is the cause."""


def lack_behind(error: BaseException) -> str:
    """What the place has no kernel for, if the error says so."""
    if isinstance(error, NotImplementedError):
        return describe(error).partition(". ")[0][:_LONGEST_NAME]
    return error.lack if isinstance(error, WrongPlaceError) else ""


class BackendFault(Exception):
    """A backend or a hook raised when asked a question. Neither test nor kernel is at fault."""


class PlaceUnavailable(Exception):
    """Raised by `Backend.device`, with the reason why this machine lacks the place."""


def unknown(what: str, value: object, choices: Iterable[str], hint: str = "") -> UsageError:
    """The error for a name that is not among `choices`, with near matches and the valid ones."""
    valid = list(dict.fromkeys(choices))
    by_lower = {choice.lower(): choice for choice in valid}
    near = difflib.get_close_matches(str(value)[:_LONGEST_NAME].lower(), by_lower, n=4)
    sentences = [f"unknown {what} {value!r}."]
    if near:
        sentences.append(f"Did you mean {' or '.join(repr(by_lower[name]) for name in near)}?")
    if not valid:
        sentences.append("There are none to choose from.")
    elif len(valid) <= _MOST_CHOICES_SHOWN:
        sentences.append(f"Valid choices: {', '.join(valid)}.")
    if hint:
        sentences.append(hint)
    return UsageError(" ".join(sentences))


def argument_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """For argparse, which shows the text of no other error than its own."""

    def parsed(text: str) -> T:
        try:
            return parse(text)
        except UsageError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parsed


def describe(error: BaseException) -> str:
    """Someone else's exception, on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())


def type_name(value: object) -> str:
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    return kind.__name__ if package == "builtins" else f"{package}.{kind.__name__}"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """One line per row, with the columns lined up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def printable(text: str) -> str:
    """For one line of a terminal, which would obey an escape sequence."""
    return text if text.isprintable() else repr(text)


def encodable(text: str) -> str:
    """Without lone surrogates, which neither a file nor xdist can carry."""
    return text.encode(errors="backslashreplace").decode()
