"""Keeps a kernel that the user compiles with `torch.compile` compiled, whatever ran before it.

After eight recompilations of a function, torch runs it eagerly for the rest of the process, with
one line in a log. So each case starts with nothing compiled, as it would alone, and has no limit.
Importing the compiler takes seconds, so all this waits until someone else has.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

_DYNAMO = "torch._dynamo.config"
_CONFIGS = (_DYNAMO, "torch._inductor.config")
_NO_LIMIT = 2**30
# pytest 9 captures this log too: hundreds of blank lines under each failure.
_TRACE_LOG = logging.getLogger("torch.__trace")


def _is_wanted(record: logging.LogRecord) -> bool:
    return "TORCH_TRACE" in os.environ


def _is_loaded() -> bool:
    return _DYNAMO in sys.modules


def without_limit() -> contextlib.AbstractContextManager[object]:
    """Also around each call: the limit is the thread's own, and a test may import the compiler."""
    if not _is_loaded():
        return contextlib.nullcontext()
    config = sys.modules[_DYNAMO]
    name = "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit"
    if getattr(config, name) >= _NO_LIMIT:
        return contextlib.nullcontext()
    return config.patch(dict.fromkeys((name, f"accumulated_{name}"), _NO_LIMIT))  # type: ignore[no-any-return]


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """For a whole case. What it changes in the compiler's settings ends with it."""
    before, stance = {name: _changed(name) for name in _CONFIGS}, None
    if _is_loaded():
        torch.compiler.reset()
        # There is no getter. Each time that this context ends, it puts the earlier stance back.
        with (stance := torch.compiler.set_stance("default")):
            pass
    _TRACE_LOG.addFilter(_is_wanted)
    try:
        with without_limit():
            yield
    finally:
        _TRACE_LOG.removeFilter(_is_wanted)
        if stance is not None:
            stance.__exit__(None, None, None)
        elif _is_loaded():
            torch.compiler.set_stance("default")
        for name, values in before.items():
            for key in _changed(name).keys() | values.keys():
                config = sys.modules[name]
                setattr(config, key, values[key] if key in values else config._config[key].default)


def _changed(name: str) -> dict[str, Any]:
    """The settings that are not at their defaults. To copy all would take ten times as long."""
    config: Any = sys.modules.get(name)
    if config is None:
        return {}
    keys = re.findall(rf"^{re.escape(name)}\.([\w.]+) = ", config.codegen_config(), re.MULTILINE)
    return {key: getattr(config, key) for key in keys}
