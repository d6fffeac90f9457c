"""`scipy.special`, which only the catalog needs."""

from __future__ import annotations

from pytest_opverify.core.errors import UsageError

try:
    from scipy import special
except ImportError as error:
    raise UsageError(
        f"the catalog takes references from SciPy ({error}). "
        'Run: pip install "pytest-opverify[catalog]"'
    ) from None

__all__ = ["special"]
