"""Registers the built-in backends, through the same hook as a vendor's."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_opverify.backends.protocol import Backend


def pytest_opverify_backends() -> list[Backend]:
    from pytest_opverify.backends.numpy import NumpyBackend
    from pytest_opverify.backends.paddle import PaddleBackend

    return [NumpyBackend(), PaddleBackend()]
