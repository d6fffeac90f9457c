"""What a backend offers so that a program's calls can be recorded, and made again elsewhere.

docs/backends.md is the manual for this module.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from pytest_opverify.core.arguments import Key
from pytest_opverify.core.backend import Place
from pytest_opverify.core.dtypes import Array, DType


@dataclass(frozen=True)
class Word:
    """One of a framework's constants among the arguments, such as a memory format."""

    text: str


DEVICE = Word("device")
"""Any device. A replay puts its own in that place."""

Form = tuple[tuple[int, ...], object, tuple[int, ...], bool]
"""A tensor's shape, dtype and strides, and whether the call's own gradient will reach it."""


class Runner(Protocol):
    def __call__(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        attrs: dict[str, Any],
        casts: int = 0,
    ) -> Any:
        """Makes the call, and records it.

        The framework first casts so many leading tensors to the dtype of the result.
        """


class Observer(Protocol):
    """Sees a running program. It is asked for each call, so it must be quick."""

    tensor: type

    def watching(self, run: Runner) -> contextlib.AbstractContextManager[object]:
        """Inside, each operator call goes through `run`. Those that `run` makes do not."""

    def unseen(self) -> tuple[str, str] | None:
        """Asked at the end: a part of the program whose calls may have escaped, and the way out."""

    def form(self, tensor: Any) -> Form | None:
        """None for one that is no plain array, such as a sparse one."""

    def values(self, tensor: Any) -> tuple[Array, int]:
        """On the host, with the tensor's offset in elements. It need not be a copy."""

    def constant(self, value: Any) -> DType | Word | None:
        """What stands for an argument that is of no built-in type. Raises if nothing does."""

    def on_backward(self, result: Any, note: Callable[[], None]) -> None:
        """Has `note` called when a gradient flows back. Only for a call whose forms ask for it."""


@dataclass(frozen=True)
class Recipe:
    """One call, as a place can make it. Its tensors are NumPy arrays."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    attrs: dict[str, Any]
    outputs: Collection[int] | None = None
    """Only the results at these positions mean the same on every device."""
    gradients: Collection[Key] = ()
    """The call stands for the gradient of `function` by these arguments."""
    is_of_dtype: bool = False
    """Its meaning depends on the dtype, so float64 is no reference."""


@runtime_checkable
class SupportsRecording(Protocol):
    """The framework's operator calls can be observed. A replay also needs references and seeds."""

    @abc.abstractmethod
    def observer(self) -> Observer:
        """For a program that has imported the framework. `load` has not been called."""

    @abc.abstractmethod
    def rebuild(
        self, name: str, args: tuple[Any, ...], attrs: dict[str, Any], place: Place
    ) -> Recipe:
        """`name` is text from a file. Raises `Unsupported` unless it is a harmless operator.

        The arguments may hold a `Word`, and the place's `native` stands for each device.
        """
