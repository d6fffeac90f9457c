"""The global random streams, from which the old tests draw their data."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

Streams = tuple[Any, Any]


def random_streams() -> Streams:
    return np.random.get_state(), random.getstate()


def set_random_streams(streams: Streams) -> None:
    np.random.set_state(streams[0])
    random.setstate(streams[1])
