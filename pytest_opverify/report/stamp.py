"""The name and version that begin each stored format."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_opverify.core.errors import UsageError


@dataclass(frozen=True)
class Stamp:
    noun: str
    version: int
    source: str
    """The flag that writes such a file."""

    @property
    def fields(self) -> dict[str, Any]:
        return {"format": f"pytest-opverify {self.noun}", "version": self.version}

    def foreign(self, path: Path) -> UsageError:
        return UsageError(
            f"{path}: it is no pytest-opverify {self.noun}. Name a file that {self.source} wrote."
        )

    def damaged(self, path: Path, detail: object) -> UsageError:
        return UsageError(
            f"{path}: the {self.noun} is cut off or damaged ({detail}). Copy it again, or make a "
            f"new one with {self.source}."
        )

    def check(self, path: Path, document: Any) -> None:
        if not isinstance(document, dict) or document.get("format") != self.fields["format"]:
            raise self.foreign(path)
        version = document.get("version")
        if type(version) is not int or version < 1:
            raise self.damaged(path, f"its version is {version!r}")
        if version > self.version:
            raise UsageError(
                f"{path}: the {self.noun} has version {version}, and this release reads up to "
                f"{self.version}. Upgrade pytest-opverify."
            )
