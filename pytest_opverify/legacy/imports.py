"""Answers imports of the old harness, and of what Paddle has renamed since."""

from __future__ import annotations

import importlib
import importlib.util
import re
import sys
import unittest
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from pytest_opverify.core.errors import describe

__tracebackhide__ = True


MODULES = {"paddle.fluid": "paddle.base"}
"""With all that is in them."""
OPERATORS = {("where", frozenset({"Condition"})): "where_index"}
"""By name and input slots, since the old name now belongs to another operator."""
ATTRIBUTES = {
    ("assign_value", f"{kind}_values"): "values"
    for kind in ("fp32", "fp64", "int8", "int32", "int64", "bool")
}
HARNESS_ATTRIBUTES = ("use_xpu", "use_npu", "use_mlu", "use_mkldnn", "use_onednn", "use_cudnn")
"""Tests give these to any operator, to say where it should run."""
OLD_IR = re.compile(rb"^\s*(from|import)\s.*\b(fluid|eager_op_test)\b", re.MULTILINE)
"""A file that imports these was written before Paddle's present form of static programs."""


def operator_now(name: str, input_slots: Collection[str]) -> str:
    return OPERATORS.get((name, frozenset(input_slots)), name)


def attribute_now(operator: str, name: str) -> str:
    return ATTRIBUTES.get((operator, name), name)


def module_now(name: str) -> str | None:
    for old, new in MODULES.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return None


SUPPLIED = {
    **dict.fromkeys(("op_test", "eager_op_test", "op_test_util"), "harness"),
    "op_test_xpu": "xpu",
    "get_test_cover_info": "xpu",
    "op": "scopes",
    "testsuite": "scopes",
    "utils": "guards",
}
"""From the name that tests import to our module in `supplied`."""
_PACKAGES = ("tests", "legacy_test", "xpu")
_MODULES = {
    **SUPPLIED,
    **{f"{package}.{name}": ours for package in _PACKAGES for name, ours in SUPPLIED.items()},
    **dict.fromkeys(("paddle.fluid.op", "paddle.base.op"), "scopes"),
    "paddle_custom_device": "vendor",
}


class _Loader:
    def __init__(self, execute: Callable[[ModuleType], None]) -> None:
        self.exec_module = execute

    def create_module(self, spec: ModuleSpec) -> None:
        return None


class Finder:
    """First on `sys.meta_path`, so that it also sees a project's own module fail."""

    def __init__(self, require_paddle: Callable[[], None], on_paddle: Callable[[], None]) -> None:
        self._require_paddle, self._on_paddle = require_paddle, on_paddle
        self._lent: set[str] = set()
        self._origins: dict[str, set[str]] = {}

    @property
    def notes(self) -> list[str]:
        """Where each module that was imported came from."""
        origins = sorted(self._origins.items())
        return [f"{', '.join(sorted(names))}: {origin}" for origin, names in origins]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "paddle":
            return self._loading_by(self._own(name, path), self._load_paddle)
        if name in _MODULES:
            own = self._own(name, path)
            # A mere directory of that name has no origin.
            if own is not None and own.origin:
                return self._loading_by(own, self._load_own)
            return self._spec(name, self._supply)
        if name in _PACKAGES and path is None and self._own(name, path) is None:
            return self._spec(name, lambda _: self._lent.add(name), is_package=True)
        if (now := module_now(name)) and importlib.util.find_spec(now):
            return self._spec(name, lambda _: self._lend(name, importlib.import_module(now)))
        return None

    def withdraw(self, *, renamed_too: bool = False) -> None:
        """Let the next import look again: the next test's directory may have its own module."""
        for name in [n for n in self._lent if renamed_too or not n.startswith("paddle")]:
            self._lent.remove(name)
            module = sys.modules.pop(name, None)
            package, _, last = name.rpartition(".")
            is_ours = name in _MODULES or not module_now(package)
            owner = sys.modules.get(module_now(package) or package)
            if is_ours and owner is not None and vars(owner).get(last) is module:
                vars(owner).pop(last, None)

    def remove(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        self.withdraw(renamed_too=True)

    def _own(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        others = (f for f in sys.meta_path if not isinstance(f, Finder) and hasattr(f, "find_spec"))
        return next(filter(None, (finder.find_spec(name, path) for finder in others)), None)

    def _spec(
        self, name: str, execute: Callable[[ModuleType], None], is_package: bool = False
    ) -> ModuleSpec:
        loader: Any = _Loader(execute)
        return ModuleSpec(name, loader, is_package=is_package)

    def _loading_by(
        self, spec: ModuleSpec | None, load: Callable[[ModuleType, Any], None]
    ) -> ModuleSpec | None:
        if spec is None or spec.loader is None:
            return spec
        real = spec.loader

        def execute(module: ModuleType) -> None:
            spec.loader = module.__loader__ = real
            load(module, real)

        spec.loader = _Loader(execute)  # type: ignore[assignment]
        return spec

    def _load_paddle(self, module: ModuleType, loader: Any) -> None:
        loader.exec_module(module)
        self._on_paddle()

    def _load_own(self, module: ModuleType, loader: Any) -> None:
        try:
            loader.exec_module(module)
        except unittest.SkipTest:
            raise
        except Exception as error:
            self._supply(module, f"{module.__file__} raised {describe(error)}")
        else:
            self._note(module.__name__, f"the project's own, {module.__file__}")

    def _supply(self, placeholder: ModuleType, why: str = "") -> None:
        name = placeholder.__name__
        self._require_paddle()
        self._lend(name, importlib.import_module(f"{__package__}.supplied.{_MODULES[name]}"))
        self._note(name, "supplied by --op-legacy" + (f", since {why}" if why else ""))

    def _lend(self, name: str, module: ModuleType) -> None:
        # An import gives what is in `sys.modules` once the loader has run.
        sys.modules[name] = module
        self._lent.add(name)

    def _note(self, name: str, origin: str) -> None:
        self._origins.setdefault(origin, set()).add(name)
