"""What the tables of Paddle share."""

from __future__ import annotations

from typing import Any

import numpy as np

from pytest_opverify.catalog.spelling import (
    Function,
    Spelling,
    in_order,
)


def raw(name: str, adapt: Function | None = None, kernel: str = "", **options: Any) -> Spelling:
    """A kernel that the Python API lacks, or runs only among others. It takes no keywords."""
    return Spelling(
        f"_C_ops.{name}", adapt or in_order(), kernel=kernel or name.removesuffix("_"), **options
    )


def tensor(values: Any, dtype: Any) -> Any:
    import paddle

    return paddle.assign(np.asarray(values)).astype(dtype)


def like(x: Any, *values: float) -> Any:
    return tensor(np.array(values, float), x.dtype)


def here() -> Any:
    import paddle

    return paddle.framework._current_expected_place_()
