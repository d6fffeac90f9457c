"""What a running case has really done, which decides whether its pass counts as verified."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.dtypes import Array, DType
from pytest_opverify.core.kernel_log import KernelLog
from pytest_opverify.core.trees import leaves

NOT_COMPILED = "only a call through `op` is compiled, and there was none"
NO_SESSION = "only an operator or a model that op_case names is known to run on the provider"


@dataclass
class Evidence:
    calls: int = 0
    """Calls of the operator that returned."""
    comparisons: int = 0
    """Arrays that were compared and agreed."""
    dtypes: set[DType] = field(default_factory=set)
    """Every dtype that went to the place or came back from it."""
    gap: str = ""
    """Why an `op.check` could not give a verdict."""
    fallbacks: list[str] = field(default_factory=list)
    """The work that happened on another device."""
    doubts: set[str] = field(default_factory=set)
    """Why nothing shows, so far, that the case ran on its place and in its mode."""
    share: float | None = None
    """The largest share of its bound that any element used."""
    zeros_pass: dict[str, bool] = field(default_factory=dict)
    """For results and for gradients, whether all zeros would have passed every comparison."""
    loose: set[str] = field(default_factory=set)
    """The stated tolerances that were as large as the values."""
    weaknesses: list[str] = field(default_factory=list)
    """What else a check has to say about how little its pass proves."""
    samples: Counter[str] = field(default_factory=Counter)
    """What `op.explore` made of the calls that it derived."""
    checked_families: set[str] = field(default_factory=set)
    failed_families: set[str] = field(default_factory=set)
    kernels: KernelLog = field(default_factory=KernelLog)
    keeps_calls: bool = False
    last_call: Arguments | None = None
    """With `keeps_calls`, the inputs to save beside a failure that does not know its own."""
    _variables: dict[int, tuple[weakref.ref[Array], str]] = field(default_factory=dict)

    def saw(self, tree: Any) -> None:
        for leaf in leaves(tree):
            if isinstance(leaf, (np.ndarray, np.generic)):
                self.dtypes.add(leaf.dtype)

    def read_variable(self, name: str, array: Array) -> None:
        """Remember where `array` came from, so that a failure can call it by that name."""
        self.saw(array)
        self._variables[id(array)] = (weakref.ref(array), name)

    def variable_name(self, value: object) -> str | None:
        known = self._variables.get(id(value))
        return known[1] if known and known[0]() is value else None
