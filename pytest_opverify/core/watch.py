"""Keeps the machinery of a fallback's discovery out of its traceback."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

from pytest_opverify.core.errors import WrongPlaceError

__tracebackhide__ = True


@dataclass(frozen=True)
class Watch:
    """A watch reports as it ends, and pytest would show contextlib's source as the culprit."""

    inner: contextlib.AbstractContextManager[object]

    def __enter__(self) -> None:
        self.inner.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        try:
            return self.inner.__exit__(*error)
        except WrongPlaceError as fallback:
            raise fallback.with_traceback(None) from error[1]
