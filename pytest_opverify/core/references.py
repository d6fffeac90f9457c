"""What a backend offers so that references, and modules, can be written in its framework.

The error model knows no framework. A backend runs the reference in float64, and shows the model
each operation that computes something, as a function of NumPy arrays. docs/backends.md is the
manual for this module.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

from pytest_opverify.core.dtypes import Array, DType

Kind = Literal["arithmetic", "addition", "jump", "function", "sum", "product", "opaque"]


@dataclass(frozen=True)
class Operation:
    """One step of a reference. A step that only moves or selects values is none."""

    kind: Kind
    """ "arithmetic" rounds once, as a product, a quotient or a square root does. "addition" adds or
    subtracts two arrays. "jump" is a comparison, `floor`, `argmax` or a cast to integers.
    "function" is one of a math library, such as `exp`. "sum" is a reduction or a scan, "product" a
    matrix product or a convolution, and "opaque" anything else."""
    terms: int = 1
    """How many values are summed for one element of the result. 0 if that is not known."""
    is_wide: bool = False
    """No operand comes from the case's data, so no kernel would do this in a half type."""
    name: str = ""
    """The framework's own, by which `op.explore` sees that a comparison drops a NaN."""


class Rounding(Protocol):
    """One trial of the error model."""

    wide: Collection[int]
    """The indices of the input arrays whose dtype is wider than the case's."""

    def apply(
        self,
        operation: Operation,
        function: Callable[[list[Array]], list[Array]],
        operands: Sequence[Array],
    ) -> list[Array]:
        """What `function(operands)` may give in a right kernel.

        `operands` are the floating ones, with a Python float as an array without axes. `function`
        may be called several times, and must not write to its arguments.
        """

    def cast(self, values: Array, dtype: DType | None) -> Array:
        """What may be left of `values` once they are stored in `dtype`, or in the case's."""


ROUNDING: ContextVar[Rounding | None] = ContextVar("opverify_rounding", default=None)
"""The trial of a NumPy reference that is going on, for a framework that it calls."""


@runtime_checkable
class SupportsReferences(Protocol):
    """A reference may take this framework's tensors."""

    @abc.abstractmethod
    def run_reference(
        self, function: Callable[..., Any], arrays: Sequence[Array], rounding: Rounding | None
    ) -> tuple[Any, bool]:
        """Call `function` on the CPU with a tensor for each array. It may write to the arrays.

        The floating arrays are float64 or complex128, and no cast to 16 or 32 bits inside may
        narrow them. Returns the result with NumPy arrays for its tensors, and whether `rounding`
        was shown the operations.
        """

    @abc.abstractmethod
    def backward_steps(self, forward: Callable[..., list[Any]], inputs: list[Any]) -> set[str]:
        """The names of the rules that differentiating `forward(*inputs)` would use.

        Casts, copies and views are left out. The name of a rule that a user wrote begins with "*".
        """


@dataclass(frozen=True)
class ModuleState:
    """Copies of a module's tensors, by name."""

    arrays: Mapping[str, Array]
    parameters: Collection[str]
    """The others are buffers."""
    trainable: Collection[str]


@runtime_checkable
class SupportsModules(Protocol):
    """The framework has callables that hold parameters, such as `torch.nn.Module`."""

    @abc.abstractmethod
    def module_state(self, module: object) -> ModuleState | None:
        """None for anything that is not one of this framework's modules."""

    @abc.abstractmethod
    def call_module(
        self,
        module: Any,
        tensors: Mapping[str, Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Call `module`, a copy, with `tensors` for its own. Gradients must reach those."""
