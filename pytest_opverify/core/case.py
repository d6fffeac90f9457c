"""One operator on one place, in one dtype and mode."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_opverify.core.arguments import positional_names
from pytest_opverify.core.backend import Place, kernel_name_of
from pytest_opverify.core.dtypes import DType
from pytest_opverify.core.names import EAGER, Device, title_of
from pytest_opverify.core.oracle import Oracle
from pytest_opverify.core.slots import SlotOperator


@dataclass(frozen=True)
class Kernel:
    """The ways in which a backend reaches an operator. At least one is set."""

    function: Callable[..., Any] | None = None
    slots: SlotOperator | None = None
    adapt: Callable[..., Any] | None = None
    """Takes the operator and then the case's arguments, where those are not the operator's own."""

    @property
    def called_slots(self) -> SlotOperator | None:
        """The slot operator, if the arguments of a call go straight to it."""
        return self.slots if self.function is None and self.adapt is None else None


@dataclass(frozen=True)
class KnownFamilies:
    """What the known failures say about the families of `op.explore`."""

    expects: Callable[[str, str, str], bool] = lambda family, kind, message: False
    """Whether a sample is known to fail, with that kind of error."""
    skipped: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Obstacle:
    """Why a case cannot run."""

    kind: Literal["absent", "not installed", "broken", "empty", "not implemented", "skipped"]
    reason: str


@dataclass(frozen=True)
class Replayed:
    """Where the call of a replayed case comes from."""

    source: str
    """As `--op-replay` takes it."""
    recording: str
    calls: int
    recorded: int


@dataclass(frozen=True, repr=False)
class Case:
    """What is to run. It never changes: what a case does is recorded on its `CaseRun`."""

    operator: str
    backend: str = ""
    place_name: str = ""
    """The place that was asked for."""
    redirect: str = ""
    """The place that stands in for it, if any."""
    dtype: DType | None = None
    mode: str = EAGER
    place: Place | None = None
    kernel: Kernel | None = None
    op: Any = None
    """The operator as the marker gives it, which is how hooks know it."""
    oracle: Oracle = field(default_factory=Oracle)
    undeclared: bool = False
    """The backend lists this operator's dtypes on the place, and this one is not among them."""
    allow_fallback: bool = False
    allow_tf32: bool = False
    may_lack: bool = False
    """Nobody has said that the place has its kernels. Where one is missing, that is no failure."""
    device: Device | None = None
    obstacle: Obstacle | None = None
    aliases: tuple[str, ...] = ()
    """The other names by which `--op-name` selects it."""
    differences: tuple[str, ...] = ()
    """How the backend is documented to depart from the usual meaning, which the case allows for."""
    known: KnownFamilies = KnownFamilies()
    has_device: bool = False
    """The test also has cases on a place other than the CPU, though they may be absent here."""
    has_other_backends: bool = False
    replayed: Replayed | None = None
    variant: str = ""
    """Ends the id where a test has several markers that would otherwise share it."""

    def __repr__(self) -> str:
        return f"<case {self.operator} {self.id}>"

    def kernel_name(self, by_slots: bool = False) -> str:
        """What the place's registry calls the operator, if anything."""
        assert self.place is not None
        kernel = self.kernel
        slots = kernel.slots if kernel and (by_slots or kernel.function is None) else None
        return kernel_name_of(self.place._backend, slots or self.op)

    @functools.cached_property
    def parameters(self) -> tuple[str, ...]:
        """The names of the operator's positional parameters, as far as they are known."""
        kernel, ref = self.kernel, self.oracle.ref
        if kernel is None or kernel.adapt is not None:
            return positional_names(ref)
        if kernel.function is None and kernel.slots is not None:
            return tuple(slot.name for slot in kernel.slots.inputs)
        return positional_names(kernel.function) or positional_names(ref)

    @functools.cached_property
    def dtype_name(self) -> str:
        return "" if self.dtype is None else self.dtype.name

    @functools.cached_property
    def id(self) -> str:
        place = f"{self.place_name}_on_{self.redirect}" if self.redirect else self.place_name
        dtype = self.dtype_name or "nothing"
        parts = (self.backend, place, dtype, "" if self.mode == EAGER else self.mode)
        return "-".join(part for part in (*parts, self.variant) if part)

    @property
    def terms(self) -> object:
        """What can differ between two cases with one id."""
        return (self.oracle, self.allow_fallback, self.allow_tf32)

    @property
    def skip_reason(self) -> str:
        assert self.obstacle is not None
        if self.obstacle.kind == "absent":
            return f"{self.backend} has no {self.place_name} here: {self.obstacle.reason}"
        if self.obstacle.kind == "not implemented":
            return f"not implemented: {self.obstacle.reason}"
        if self.obstacle.kind == "empty":
            return f"{self.operator} expands to nothing: {self.obstacle.reason}"
        return self.obstacle.reason

    @functools.cached_property
    def title(self) -> str:
        return title_of(
            self.operator, self.backend, self.place_name, self.redirect, self.dtype_name, self.mode
        )
