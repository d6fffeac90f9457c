"""Sees Paddle run a kernel on the CPU for a device, which it tells only in its logs.

Eager mode raises instead while `FLAGS_enable_api_kernel_fallback` is off, except on an XPU whose
support list lacks the kernel. A static program ignores the flag. So we read Paddle's log for the
first, and its printout of the lowered program for the second.
"""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Iterator

import numpy as np
import paddle
from paddle.base import core

from pytest_opverify.backends.host import Tap, tapped
from pytest_opverify.backends.paddle import tensors
from pytest_opverify.backends.paddle.state import flags_set
from pytest_opverify.core.backend import Place

__tracebackhide__ = True


FLAG = "FLAGS_enable_api_kernel_fallback"
_REFUSAL = re.compile(rf"of kernel `(\w+)` is not registered.*{FLAG}", re.DOTALL)
_LOG_LINE = re.compile(r"^.*missing \S+ kernel: (\w+),.*fallbacking to CPU one!\n", re.MULTILINE)
_CHATTER = re.compile(r"^\w\d{4} \S+ +\d+ kernel_factory\.cc:\d+\].*\n", re.MULTILINE)
_PROGRAM = re.compile(
    r"^Splited Program .*\n|^(IR \w.*|\w*Program.* is ?:)\n?\{\n(?s:.*?)^\}\n+", re.MULTILINE
)
UNHEARD = "with fallback allowed, this Paddle tells of one only in a call through `op`"
# With a value of more than 15 characters, Paddle frees it twice as it exits, and aborts or hangs.
_UNHEARD_ON_XPU = (
    "this Paddle does not log its eager fallbacks, and an XPU shows no other sign. "
    "Start pytest with GLOG_vmodule='kernel_fact*=3'"
)
# On every device these write their result to the host, as shape_kernel.cc does.
HOST_RESULTS = ("shape", "shape64", "is_empty", "array_length")


def set_log_level(level: int) -> None:
    """Call it early: a log statement that has once run without a level of its own stays mute."""
    if hasattr(core, "set_vlog_level"):
        core.set_vlog_level({"kernel_factory": level})


def host_result_calls() -> list[str | None]:
    """While Paddle counts eager calls, this changes when one of those kernels runs."""
    return list(map(core.get_low_precision_op_list().get, HOST_RESULTS))


def refused_kernel(error: Exception) -> str | None:
    """The kernel that an eager call lacked, if that is the error."""
    match = _REFUSAL.search(str(error))
    return match[1] if match else None


class Watcher:
    def __init__(self) -> None:
        self._depth = 0
        self._turn = threading.RLock()
        set_log_level(0)

    @contextlib.contextmanager
    def _log(self, place: Place) -> Iterator[Tap]:
        # Where the flag is enough, a kernel that crashes keeps its last words.
        if not _needs_log(place):
            yield Tap()
            return
        self._depth += 1
        set_log_level(3)
        try:
            with tapped(2, hide=_CHATTER) as logged:
                yield logged
        finally:
            self._depth -= 1
            set_log_level(3 if self._depth else 0)

    @contextlib.contextmanager
    def watch(self, place: Place, expect_program: bool = False) -> Iterator[None]:
        refused = None
        with (
            # Flags and logs are the whole process's, so the checks of a test's threads take turns.
            self._turn if place.is_inside_check else contextlib.nullcontext(),
            flags_set({"FLAGS_print_ir": True}),
            tapped(1, hide=_PROGRAM) as printed,
            self._log(place) as logged,
        ):
            try:
                yield
            except RuntimeError as error:
                if (refused := refused_kernel(error)) is None or place.allow_fallback:
                    raise
        if expect_program and not has_kernels(printed.text):
            place.add_doubt("Paddle did not show which kernels its static program ran")
        for kernel in filter(None, (*_LOG_LINE.findall(logged.text), refused)):
            report_missing(place, kernel)
        if names := dict.fromkeys(cpu_kernels(printed.text)):
            place.report_fallback(f"{', '.join(names)} ran on the CPU")

    def doubt_unless_heard(self, place: Place) -> None:
        """Where only the log tells of an eager fallback, try it on a kernel of the CPU alone."""
        if not _needs_log(place):
            return
        matrix = tensors.to_eager(np.ones((1, 1), "float32"), place.native)
        with flags_set({FLAG: True}), self._log(place) as logged, contextlib.suppress(Exception):
            paddle.linalg.eigvals(matrix)
        if not _LOG_LINE.search(logged.text):
            place.add_doubt(_UNHEARD_ON_XPU if place.kind == "xpu" else UNHEARD)


def _needs_log(place: Place) -> bool:
    return place.allow_fallback or place.kind == "xpu"


def report_missing(place: Place, kernel: str) -> None:
    place.report_fallback(f"{kernel} has no kernel on {place.kind} for these arguments")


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
