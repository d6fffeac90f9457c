"""The machine and the process that we run in."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
from collections.abc import Iterator, Mapping
from pathlib import Path


@functools.cache
def cpu_name() -> str:
    with contextlib.suppress(OSError):
        text = Path("/proc/cpuinfo").read_text(errors="replace")
        if model := re.search(r"^model name\s*:\s*(\S.*)", text, re.MULTILINE):
            return model[1]
    return f"{platform.machine()} CPU".strip()


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a while."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
