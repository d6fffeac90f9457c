"""Without xdist: fails the run when a kernel calls C's `exit`, whose status would be pytest's.

`exit` skips all of Python's clean-up, but runs the C library's handlers. `_exit` runs none, so
only a worker's controller can see that.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

import pytest

# Our handler needs the GIL. Should another thread keep that, an alarm ends the process.
_PATIENCE_SECONDS = 10


@contextlib.contextmanager
def guarded(config: pytest.Config) -> Iterator[None]:
    library: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
    # Elsewhere, as in musl, a handler cannot be taken back, and would outlive the interpreter.
    if not hasattr(library, "gnu_get_libc_version"):
        yield
        return
    watched = [os.getpid()]

    def on_exit(_: object, status: int) -> None:
        if os.getpid() in watched:  # A forked child may exit as it likes.
            with contextlib.suppress(Exception):
                library.fflush(None)
                _explain(config, status)
            os._exit(status % 256 or pytest.ExitCode.TESTS_FAILED)

    def withdraw() -> None:
        """That runs the handlers, which now do nothing, and takes them off the list."""
        watched.clear()
        left = signal.alarm(0)
        library.__cxa_finalize(owner)
        signal.alarm(left)
        atexit.unregister(withdraw)

    owner = ctypes.c_void_p(id(watched))
    handler = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(on_exit)
    library.__cxa_atexit(handler, None, owner)
    library.__cxa_atexit(library.alarm, ctypes.c_void_p(_PATIENCE_SECONDS), owner)
    atexit.register(withdraw)
    try:
        yield
    finally:
        withdraw()


def _explain(config: pytest.Config, status: int) -> None:
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0] or "collection"
    output = ""
    manager: Any = config.pluginmanager.get_plugin("capturemanager")
    if manager is not None and manager.is_globally_capturing():
        manager.suspend_fixture()
        manager.suspend_global_capture()
        output = "".join(manager.read_global_capture())
    sys.stdout.flush()
    print(
        f"\n{output}ERROR: native code called exit({status}) during {test}, so the run ends here "
        "and fails. With pytest-xdist and -n1, that costs only the one case.",
        file=sys.stderr,
        flush=True,
    )
