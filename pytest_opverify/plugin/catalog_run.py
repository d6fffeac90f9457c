"""The catalog crashes and hangs released kernels, so its run has a worker."""

from __future__ import annotations

from collections.abc import Generator

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    """Before xdist reads its flags. What the user has chosen stays."""
    option = config.getoption
    may_choose = option("numprocesses", 0) is None and not option("tx", None)
    is_watched = option("usepdb", False) or option("trace", False) or option("capture", "") == "no"
    if may_choose and not (is_watched or hasattr(config, "workerinput")):
        config.option.numprocesses = 1
    return (yield)
