"""Frozen dataclasses on the path of every case."""

from __future__ import annotations

from typing import TypeVar

T = TypeVar("T")


def replaced(value: T, /, **changes: object) -> T:
    """`dataclasses.replace` at a tenth of its cost, for a class that has no cached property."""
    twin = object.__new__(type(value))
    object.__setattr__(twin, "__dict__", vars(value) | changes)
    return twin
