"""Tells the user what a slow check is doing."""

from __future__ import annotations


def doing(step: str) -> None:
    """The running check has begun this step."""
