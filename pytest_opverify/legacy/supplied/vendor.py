"""`paddle_custom_device`, which comes with a device and which its tests ask for a version."""

from __future__ import annotations

from types import SimpleNamespace

from pytest_opverify.core.names import PlaceName
from pytest_opverify.legacy.places import native_for

__tracebackhide__ = True


def _npu_version() -> dict[str, str]:
    native_for(PlaceName("npu", 0))  # Skips, unless another place stands in.
    # Newer than any release, so that no test is left out for its version.
    return {"cann": "99.0.0"}


npu = SimpleNamespace(version=_npu_version)
