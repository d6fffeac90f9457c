"""A pytest plugin: the numpy backend has the CPU alone, whatever this machine has."""

import sys

import pytest


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for library in ("cupy", "dpnp"):
        patch.setitem(sys.modules, library, None)
