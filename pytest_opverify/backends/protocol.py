"""What a framework has to provide."""

from __future__ import annotations

import abc
import contextlib
import importlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pytest_opverify.backends.host import cpu_name
from pytest_opverify.core.dtypes import Array, DType
from pytest_opverify.core.errors import Mendable, Unsupported
from pytest_opverify.core.names import EAGER
from pytest_opverify.core.place import Place
from pytest_opverify.core.run import current_run
from pytest_opverify.core.slots import SlotOperator
from pytest_opverify.core.store import DictStore, Store
from pytest_opverify.core.trees import map_leaves

__tracebackhide__ = True


class Backend(abc.ABC):
    """Subclass this, and return an instance from the `pytest_opverify_backends` hook.

    It is a base class and not a Protocol so that a later release can add methods with defaults.
    Creating an instance must not import the framework: `load` does, once a case needs it.
    """

    name: str
    """Lower-case letters, digits and underscores. It begins each test id."""
    package: str | None = None
    """The framework's import name. Callables from it belong to this backend."""
    modes: tuple[str, ...] = (EAGER,)
    """The first is for a case that names none."""
    usual_dtypes: tuple[str, ...] = ("float32", "float64")
    """For a case that names no dtypes, on an operator that declares none."""

    def load(self) -> str:
        """Import the framework and return its version."""
        if self.package is None:
            return ""
        return str(getattr(importlib.import_module(self.package), "__version__", ""))

    def extra_kinds(self) -> Iterable[str]:
        """Kinds of place beyond cpu, gpu and xpu."""
        return ()

    @abc.abstractmethod
    def device(self, kind: str, index: int) -> Any:
        """The framework's device object. Raises `PlaceUnavailable` with the reason if absent."""

    def device_count(self, kind: str) -> int:
        """How many devices of a kind that is present xdist workers may spread over."""
        return 1

    def device_name(self, place: Place) -> str:
        """The real device behind `place`, for the header and the summary."""
        return cpu_name() if place.kind == "cpu" else str(place.native)

    @abc.abstractmethod
    def is_tensor(self, value: object) -> bool: ...

    @abc.abstractmethod
    def to_tensor(self, array: Array, place: Place) -> Any:
        """A copy of `array` on `place`, with the same shape and dtype."""

    @abc.abstractmethod
    def to_numpy(self, tensor: Any, place: Place) -> Array:
        """A finished copy of `tensor` on the host.

        For a tensor that is not on `place`, call `place.report_fallback` first, or raise.
        """

    def operator(self, name: str) -> Callable[..., Any] | None:
        """The framework's own operator of that name, if it has one."""
        return None

    def operator_names(self) -> Iterable[str]:
        """The names that are offered as near matches for an unknown one."""
        return ()

    def place_dtypes(self, place: Place) -> Iterable[object]:
        """The dtypes that `place` computes in. Groups such as "floating" are drawn from them."""
        return self.usual_dtypes

    def operator_dtypes(
        self, op: str | Callable[..., Any], place: Place
    ) -> Iterable[object] | None:
        """The dtypes in which `op` has a kernel on `place`, or None if that is not known."""
        return None

    def activate(self, place: Place, mode: str) -> contextlib.AbstractContextManager[object]:
        """Make `place` and `mode` current for one case, and undo whatever the case changed."""
        return contextlib.nullcontext()

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        place: Place,
        mode: str,
    ) -> Any:
        """Run `function` on `place` in `mode`, from NumPy arguments to NumPy results."""

        def send(leaf: Any) -> Any:
            return self.to_tensor(leaf, place) if isinstance(leaf, np.ndarray) else leaf

        return map_leaves(
            function(*map_leaves(args, send), **map_leaves(kwargs, send)),
            lambda leaf: self.to_numpy(leaf, place) if self.is_tensor(leaf) else leaf,
        )

    def view(
        self,
        tensor: Any,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int,
        place: Place,
    ) -> Any:
        """A view into the flat `tensor` that shares its memory, or None if there is no such thing.

        The strides and the offset count elements. `op.explore` makes its layouts with this.
        """
        return None

    # The rest serves the built-in backends, and is not public.

    _builtin = False
    _also_needs: tuple[str, ...] = ()
    """Packages besides `package` without which it counts as not installed."""
    _also_owns: tuple[str, ...] = ()
    """Packages besides `package` whose callables belong to it."""
    _kinds_need_framework = False
    """`extra_kinds` works only after `load`."""
    _own_kinds: tuple[str, ...] = ()
    """The framework's further kinds. They expand where present or asked for."""
    _plugin_kinds: tuple[str, ...] = ()
    """Kinds from well-known device plugins. Naming an absent one is a skip, and not a typo."""
    _sees_fallback = False
    """It reports every fallback itself, so an undeclared dtype may have its run."""
    _reads_models = False
    _immutable = False
    """No kernel can write to a tensor, so inputs need not be read back."""
    _flushes_subnormals = False
    _compiles_each_shape = False
    """Also in its first mode."""
    _conjugates_gradients = False
    """Its complex gradients are the conjugates of torch's and Paddle's."""

    def _shared_array(self, tensor: Any, place: Place) -> Array | None:
        """What `to_numpy` would give, without the copy, if `tensor` is on `place` and the host."""
        return None

    def _held_dtype(self, dtype: DType) -> DType:
        """The dtype in which the framework, as it is set up now, holds values of `dtype`."""
        return dtype

    def _in_full_width(self) -> contextlib.AbstractContextManager[object]:
        """For a reference that uses the framework: inside, float64 is real."""
        return contextlib.nullcontext()

    def _lacks(self, op: Any, place: Place) -> str:
        """Why `op` makes no sense on this place, if it does not."""
        return ""

    def _kernel_name(self, op: Any) -> str:
        """What the registry calls `op`: a name, a callable, a model or a `SlotOperator`."""
        if isinstance(op, str):
            return op
        name = str(getattr(op, "__name__", ""))
        return name if name and self.operator(name) is op else ""

    def _registry_of(self, place: Place) -> Mapping[str, Iterable[object] | None]:
        """The dtypes of each kernel, where they are known. That of a gradient ends in `_grad`."""
        names = self.operator_names()
        return {self._kernel_name(name): self.operator_dtypes(name, place) for name in names}

    def _bind(self, function: Callable[..., Any], place: Place, mode: str) -> Callable[..., Any]:
        """`function` as it runs on the framework's tensors, on `place` and in `mode`."""
        return function

    def _differentiate(
        self,
        forward: Callable[..., list[Any]],
        inputs: list[Any],
        incoming: list[Any],
    ) -> list[Any]:
        """The gradient of each input, or None, given that of each output of `forward(*inputs)`."""
        # Where the test also runs on other backends, it is written for those that have some.
        lack = Unsupported if current_run().case.has_other_backends else Mendable
        raise lack(
            f"the {self.name} backend has no automatic gradients. Pass your own function as "
            "op.check_grad(..., backward=...)"
        )

    def _watch(self, place: Place) -> contextlib.AbstractContextManager[object]:
        """Reports to a device `place` the fallbacks that happen inside. Watches can nest."""
        return contextlib.nullcontext()

    def _as_both(self, place: Place) -> Any:
        """For `self.place` in a test class: `place`, which may also pass for its native one."""
        return place

    def _scalar_type(self, dtype: DType) -> type:
        """The NumPy type in which the framework's own tests hold `dtype`."""
        return dtype.type

    def _new_store(self, place: Place) -> Store:
        return DictStore(place)

    def _slot_operator(self, name: str) -> SlotOperator | None:
        return None

    def _model(self, path: Path) -> SlotOperator | None:
        return None
