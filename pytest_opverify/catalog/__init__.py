"""Ready cases for standard operators: `pytest --pyargs pytest_opverify.catalog`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_opverify.catalog.spelling import Difference, Spelling

__all__ = ["Difference", "Spelling"]


def __getattr__(name: str) -> Any:
    """They need NumPy, and every `python -m pytest_opverify` imports this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pytest_opverify.catalog import spelling

    return getattr(spelling, name)
