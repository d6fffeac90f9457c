"""Keeps pytest from rewriting the asserts of this package, as it does for every plugin.

It would compile each module anew wherever it cannot keep its own cache, and ignore pip's.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder


class _PlainFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        is_ours = name.startswith("pytest_opverify.") and ".test_" not in name
        return PathFinder.find_spec(name, path) if is_ours else None


def import_plainly() -> None:
    """Each run of pytest puts its own finder first, so each needs this anew."""
    others = (finder for finder in sys.meta_path if getattr(finder, "__module__", "") != __name__)
    sys.meta_path[:] = [_PlainFinder, *others]


import_plainly()
