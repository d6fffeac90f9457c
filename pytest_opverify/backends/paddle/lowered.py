"""Reads from Paddle's printout of a lowered program which kernels it gave to the CPU."""

from __future__ import annotations

import re
from collections.abc import Iterator

# `(%4) = "exp(phi_kernel)" (%3) {kernel_key:<backend:CPU|...`. Newer releases put in an [id:7].
_OPERATION = re.compile(
    r'^\s*\((?P<results>[^()]*)\) = "(?P<name>[^"(]+)[^"]*"(?: \[id:\d+\])? '
    r"\((?P<operands>[^()]*)\)(?P<rest>.*)",
    re.MULTILINE,
)
_BACKEND = re.compile(r"kernel_key:<backend:(\w+)")
# These compute nothing, and Paddle runs them on the CPU by design.
_PLUMBING = re.compile("fetch|feed|data|memcpy.*|shadow_.*|print|assert|has_elements|select_.*put")
# Their results describe a tensor, and Paddle does arithmetic on sizes on the CPU.
_SIZES = re.compile("shape(64)?|numel|array_length|is_empty")


def has_kernels(printout: str) -> bool:
    return _BACKEND.search(printout) is not None


def cpu_kernels(printout: str) -> Iterator[str]:
    """Those that work on tensor data, unlike the ones for attributes and sizes."""
    data: set[str] = set()
    for operation in _OPERATION.finditer(printout):
        name, rest = operation["name"].rpartition(".")[2], operation["rest"]
        results, operands = (
            set(re.findall(r"%\w+", operation[p])) for p in ("results", "operands")
        )
        backend = _BACKEND.search(rest)
        on_cpu = backend is not None and backend[1] in ("CPU", "ONEDNN")
        # A constant for an attribute asks for the CPU. Any other source gives data.
        is_source = "place:Place(" in rest and "place:Place(cpu)" not in rest
        is_data = not _SIZES.fullmatch(name) and bool(
            is_source or operands & data or (backend is not None and not on_cpu)
        )
        # The printout may hold several programs, whose numbers each start anew.
        data = data | results if is_data else data - results
        if is_data and on_cpu and not _PLUMBING.fullmatch(name):
            yield name.removesuffix("_")  # A later pass makes it in-place, and prints it again.
