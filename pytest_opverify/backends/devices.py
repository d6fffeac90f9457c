"""The wording that backends share for a device that is not there."""

from __future__ import annotations

from pytest_opverify.core.errors import PlaceUnavailable
from pytest_opverify.core.text import counted


def check_index(framework: str, kind: str, index: int, count: int) -> None:
    if count == 0:
        raise PlaceUnavailable(f"{framework} finds no {kind} device")
    if index >= count:
        devices = counted(count, f"{kind} device")
        raise PlaceUnavailable(f"{framework} finds {devices}, so there is no {kind}:{index}")
