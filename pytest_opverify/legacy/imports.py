"""Answers imports of the old harness, and of what Paddle has renamed since.

Our harness replaces the project's, which is then loaded only for a name that ours lacks. The
harness's small helper modules have names that any project may use, so there the project's own wins.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import re
import sys
import unittest
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from pytest_opverify.core.errors import UsageError, describe, unknown
from pytest_opverify.legacy import tree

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


HARNESS = {
    **dict.fromkeys(("op_test", "eager_op_test", "op_test_util"), "harness"),
    **dict.fromkeys(("op_test_xpu", "get_test_cover_info"), "xpu"),
}
"""From the name that tests import to our module in `supplied`."""
SUPPLIED = {**HARNESS, "op": "scopes", "testsuite": "scopes", "utils": "guards"}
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


class Replaced:
    """A harness module of the project, in whose place ours was imported."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self.path = Path(str(spec.origin))
        source = self.path.read_bytes()
        self._words = set(re.findall(rb"import \*|\w+", source))
        self._methods = set(re.findall(rb"^\s+def (\w+)", source, re.MULTILINE))

    def defines(self, method: str) -> bool:
        return not method.startswith("__") and method.encode() in self._methods

    def may_have(self, name: str) -> bool:
        """Tools ask any module for many names, and loading this one for them could only fail."""
        return not name.startswith("__") and bool({name.encode(), b"import *"} & self._words)

    @functools.cached_property
    def module(self) -> ModuleType:
        module = importlib.util.module_from_spec(self._spec)
        try:
            self._spec.loader.exec_module(module)  # type: ignore[union-attr]
        except Exception as error:
            raise ImportError(
                f"--op-legacy does not supply this name, and the project's own {self.path} "
                f"raised {describe(error)}"
            ) from error
        return module


class _Harness(ModuleType):
    """Our names, and then the project's."""

    def __init__(self, name: str, ours: ModuleType, own: Replaced) -> None:
        super().__init__(name, ours.__doc__)
        vars(self).update((key, getattr(ours, key)) for key in ours.__all__)
        self.__file__, self._own = ours.__file__, own

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            names = {*vars(self)}
            with contextlib.suppress(ImportError):
                names.update(vars(self._own.module))
            return sorted(key for key in names if key[0].isalpha())
        if not self._own.may_have(name):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(self._own.module, name)


def kept_modules(names: Collection[str]) -> set[str]:
    """Those of `op_legacy_keep`. A kept module holds for every prefix of its name."""
    kept = {re.sub(r".*[./]", "", name.removesuffix(".py")) for name in names}
    for name in sorted(kept - SUPPLIED.keys()):
        raise UsageError(f"op_legacy_keep: {unknown('harness module', name, HARNESS)}")
    return kept


class Neighbours:
    """Last on `sys.meta_path`: finds what the current file would find from its own folder."""

    def __init__(self, finder: Finder) -> None:
        self._finder = finder

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        file = self._finder.file
        return None if path or not file else PathFinder.find_spec(name, tree.folders_of(file))


class Finder:
    """First on `sys.meta_path`, so that it also sees a project's own module fail."""

    def __init__(
        self,
        kept: Collection[str] | None,
        require_paddle: Callable[[], None],
        on_paddle: Callable[[], None],
    ) -> None:
        """With None for `kept` nothing is supplied, and it only tells when Paddle is loaded."""
        self._kept, self._require_paddle, self._on_paddle = kept, require_paddle, on_paddle
        self.file: Path | None = None
        """The test file that is being imported or run."""
        self.replaced: dict[Path, Replaced] = {}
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
        if self._kept is None:
            return None
        if name in _MODULES:
            own, last = self._own(name, path), name.rpartition(".")[2]
            # A mere directory of that name has no origin.
            if own is None or not own.origin:
                return self._spec(name, self._supply)
            if last in self._kept or Path(own.origin) == self.file:
                self._note(name, f"the project's own, {own.origin}")
                return own
            if last not in HARNESS:
                return self._loading_by(own, self._load_own)
            if Path(own.origin) not in self.replaced:
                self.replaced[Path(own.origin)] = Replaced(own)
            replaced = self.replaced[Path(own.origin)]
            why = f", in place of {replaced.path}"
            return self._spec(name, lambda module: self._supply(module, why, replaced))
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

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        last = Neighbours(self)
        sys.meta_path[:] = [self, *sys.meta_path, last]
        try:
            yield
        finally:
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in (self, last)]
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
            self._supply(module, f", since {module.__file__} raised {describe(error)}")
        else:
            self._note(module.__name__, f"the project's own, {module.__file__}")

    def _supply(self, placeholder: ModuleType, why: str = "", own: Replaced | None = None) -> None:
        name = placeholder.__name__
        self._require_paddle()
        ours = importlib.import_module(f"{__package__}.supplied.{_MODULES[name]}")
        self._lend(name, ours if own is None else _Harness(name, ours, own))
        self._note(name, f"supplied by --op-legacy{why}")

    def _lend(self, name: str, module: ModuleType) -> None:
        # An import gives what is in `sys.modules` once the loader has run.
        sys.modules[name] = module
        self._lent.add(name)

    def _note(self, name: str, origin: str) -> None:
        self._origins.setdefault(origin, set()).add(name)
