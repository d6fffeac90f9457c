"""Which kernels of the place's registry a case has verified, or has found wrong."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from pytest_opverify.core.errors import Unsupported
from pytest_opverify.core.names import GRADIENT_SUFFIX


@dataclass
class KernelLog:
    is_on: bool = False
    """Coverage is measured. Otherwise nobody asks a backend for names."""
    current: str = ""
    """That of the last call, if it has a name in the registry."""
    verified: set[str] = field(default_factory=set)
    _in_backward: bool = False
    _counts_gradient: bool = True

    def calling(self, name: str) -> None:
        if not self._in_backward:
            self.current = name

    def really_ran(self, names: Collection[str]) -> None:
        """A function need not run the kernel of its own name: `pow` has two."""
        if self.current and not self._in_backward and self.current not in names:
            self.current = next(iter(names)) if len(names) == 1 else ""

    def agreed(self, is_gradient: bool) -> None:
        if self.current and (self._counts_gradient or not is_gradient):
            self.verified.add(self.current + GRADIENT_SUFFIX * is_gradient)

    def suspect(self, is_gradient: bool = False) -> str:
        """The kernel to blame for a failure."""
        if not self.current or not self._counts_gradient:
            return ""
        return self.current + GRADIENT_SUFFIX * (is_gradient or self._in_backward)

    def differentiating(self, counts: bool = True) -> KernelLog:
        """A context for the backward. `counts` says that it is the registry's own."""
        self._in_backward, self._counts_gradient = True, counts
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # After a failure it stays as it is, and so points at the gradient's kernel.
        if error is None or isinstance(error, Unsupported):
            self._in_backward, self._counts_gradient = False, True
