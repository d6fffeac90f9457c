"""ONNX Runtime's table of kernels, read in a process of its own.

Asking for it starts every provider of the build. That crashes the OpenVINO build, and raises in a
CUDA build without a driver.
"""

from __future__ import annotations

import json
import subprocess
import sys
from typing import NamedTuple

_SCRIPT = """
import json, sys
sys.path[:] = json.load(sys.stdin)
from onnxruntime.capi._pybind_state import get_all_opkernel_def
rows = [
    (k.domain, k.op_name, k.provider, *k.version_range, k.type_constraints)
    for k in get_all_opkernel_def()
]
print()
print(json.dumps(rows), flush=True)
"""
_SECONDS = 120
_OPEN_END = 2**31 - 1


class KernelRow(NamedTuple):
    domain: str
    name: str
    provider: str
    first: int
    last: int
    types: dict[str, list[str]]

    def serves(self, version: int) -> bool:
        """A kernel with an open end serves only the version that it starts at."""
        return self.first == version or self.first < version <= self.last < _OPEN_END


def read_kernel_table() -> list[KernelRow]:
    """Empty where the build cannot give it."""
    try:
        child = subprocess.run(
            [sys.executable, "-c", _SCRIPT],
            input=json.dumps(list(map(str, sys.path))).encode(),
            capture_output=True,
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return []
    # A provider may print to the same stream.
    tables = [line for line in child.stdout.splitlines() if line.startswith(b'[["')]
    return [KernelRow(*row) for row in json.loads(tables[0])] if tables else []
