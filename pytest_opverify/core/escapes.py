"""What became of the errors that a case's checks raised, where the test still ended without one.

An exception's traceback begins at the outermost frame that it has reached. That frame tells
whether the test caught it, or a thread, a future or a task swallowed it. A forked process
has its own copy of the run, so it leaves word in shared memory.
"""

from __future__ import annotations

import mmap
import os
import traceback
from types import FrameType

_RUNNERS = ("threading", "concurrent", "multiprocessing", "asyncio")
_LONGEST_WORD = 1024


def is_disagreement(error: BaseException) -> bool:
    """Whether one of our checks raised it. A kernel's own `assert` only refuses its input."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_ours = bool(frames) and _package(frames[-1].f_globals) == _package(globals())
    return isinstance(error, AssertionError) and is_ours


class Escapes:
    def __init__(self, outer: Escapes | None = None) -> None:
        self._outer = outer
        self._errors: list[Exception] = []
        self._disagreement = ""
        self._shared: tuple[int, mmap.mmap] | None = None
        """After a fork: the process that runs the test, and where the others write."""

    def before_fork(self) -> None:
        self._shared = self._shared or (os.getpid(), mmap.mmap(-1, _LONGEST_WORD))

    def __bool__(self) -> bool:
        return bool(self._errors)

    def add(self, error: Exception, may_disagree: bool) -> None:
        if self._errors:
            # An error keeps its frames and their arrays alive, and a loop may catch thousands.
            running = {frame for frame, _ in traceback.walk_stack(None)}
            last = self._errors[-1].__traceback__
            if last is not None and last.tb_frame in running and not _is_runner(last.tb_frame):
                self._errors.pop()
        self._errors.append(error)
        if may_disagree and not self._disagreement and is_disagreement(error):
            self._disagreement = str(error).partition("\n")[0] or type(error).__name__
            shared = self._shared if self._outer is None else self._outer._shared
            if shared and shared[0] != os.getpid():
                word = self._disagreement.encode(errors="replace")[:_LONGEST_WORD]
                shared[1][: len(word)] = word

    @property
    def lost(self) -> Exception | None:
        """The first error that never reached the test."""
        found = next((error for error in self._errors if _is_lost(error)), None)
        if self._shared and (word := self._shared[1][:].rstrip(b"\0")):
            found = found or AssertionError(word.decode(errors="replace"))
        return self._outer.lost if found is None and self._outer is not None else found

    @property
    def caught(self) -> str:
        """The first line of the first disagreement."""
        return self._disagreement or ("" if self._outer is None else self._outer.caught)


def _is_lost(error: Exception) -> bool:
    outermost = error.__traceback__
    if outermost is None:  # unittest's assertRaises takes it away.
        return False
    # A frame that never ran on has let the error through to C code, such as asyncio's Task.
    has_run_on = outermost.tb_frame.f_lasti != outermost.tb_lasti
    return _is_runner(outermost.tb_frame) or not has_run_on


def _is_runner(frame: FrameType) -> bool:
    return _package(frame.f_globals) in _RUNNERS


def _package(names: dict[str, object]) -> str:
    return str(names.get("__name__")).partition(".")[0]
