"""The host's memory: how much is free, and what new blocks hold, so that an unwritten output shows.

A freed block often still holds a right answer, and the next `empty` of its size gets it. glibc can
fill each block as it hands it out (M_PERTURB in mallopt(3)), which reaches NumPy, torch, Paddle and
plain C alike, changes nothing in how they compute, and costs one memset. Only small blocks escape,
since NumPy and glibc keep those in caches by size. We stock the caches for the sizes that we know.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from pytest_opverify.core.dtypes import Array

ONES = 0xFF
"""These bytes are NaN in every usual floating dtype, and -1 as a signed integer."""
SMALL = 1032
"""The most bytes in a block that NumPy or glibc may take from a cache."""

_M_PERTURB = -6
# Seven of a size fit in NumPy's cache, and seven more in glibc's.
_CACHED = 14
# The setting is the process's, and checks may run in several threads.
_SETTINGS: list[int] = []


@functools.cache
def _mallopt() -> Callable[[int, int], object]:
    try:
        return ctypes.CDLL("libc.so.6").mallopt
    except (OSError, AttributeError):
        return lambda option, value: None


def small_sizes(arrays: Iterable[Array]) -> set[int]:
    """In bytes: of each array, a row and a column of it, also in the dtypes of an accumulator."""
    sizes = {0}
    for array in arrays:
        row = max((*array.shape[-1:], 1))
        counts = (array.size, row, array.size // row)
        sizes.update(count * width for count in counts for width in (array.itemsize, 4, 8))
    return {size for size in sizes if size <= SMALL}


@contextlib.contextmanager
def filled(byte: int | None, like: Iterable[Array] = ()) -> Iterator[None]:
    """Inside, new blocks hold `byte`: the large ones, and those of the arrays' `small_sizes`."""
    if byte is None:
        yield
        return
    # It takes the complement of the lowest byte, and is off at zero.
    _SETTINGS.append(setting := 0x100 | (byte ^ 0xFF))
    _mallopt()(_M_PERTURB, setting)
    try:
        sizes = small_sizes(like)
        # For a block aligned to 64 bytes, as torch's are, glibc takes a larger one and trims it.
        for size in sizes.union(max(32, (size + 23) // 16 * 16) + 96 for size in sizes):
            # Not `np.full`, which would leave a block of its own on top of a cache.
            block = np.frombuffer(bytes([byte]) * size, np.uint8)
            blocks = list(map(np.ndarray.copy, [block] * _CACHED))
            del blocks
        yield
    finally:
        _SETTINGS.remove(setting)
        own = os.environ.get("MALLOC_PERTURB_", "")
        _mallopt()(_M_PERTURB, (_SETTINGS[-1:] or [int(own) if own.isdecimal() else 0])[0])


def empty_bytes(size: int) -> Array:
    return np.empty(size, np.uint8)


@functools.cache
def reaches(empty: Callable[[int], Array] = empty_bytes) -> bool:
    """Whether `filled` works for a function that makes an array of so many unwritten bytes."""

    def holds(byte: int) -> bool:
        with filled(byte):
            return bool((empty(4 * SMALL) == byte).all())

    return holds(ONES) and holds(1)


def bits_of(array: Array) -> Array:
    """A view as unsigned integers. A further axis has the parts of each element."""
    width = array.itemsize // 2 if array.dtype.kind == "c" else array.itemsize
    return array[..., None].view(f"u{np.gcd(width, 8)}")


def free_memory() -> float:
    """With a tenth to spare. Zero where the system does not tell."""
    try:
        meminfo = Path("/proc/meminfo").read_text("ascii")
    except OSError:
        return 0
    free = 1024 * sum(map(int, re.findall(r"^MemAvailable: *(\d+)", meminfo, re.MULTILINE)))
    with contextlib.suppress(OSError, ValueError):  # A container has a limit of its own.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text("ascii"))
        free = min(free, limit - _pages_in_use(1))
    return 0.9 * free


def _pages_in_use(column: int) -> int:
    """In bytes: 0 for all that this process has mapped, and 1 for what is resident."""
    pages = Path("/proc/self/statm").read_text("ascii").split()[column]
    return int(pages) * os.sysconf("SC_PAGE_SIZE")


@contextlib.contextmanager
def limited_to(free: float) -> Iterator[None]:
    """A kernel's temporaries then raise an error, where the system would have ended the process."""
    if sys.platform != "linux":
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    limits = (_pages_in_use(0) + int(free), *(n for n in before if n != resource.RLIM_INFINITY))
    resource.setrlimit(resource.RLIMIT_AS, (min(limits), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
