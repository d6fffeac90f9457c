"""The built-in backends, and the names with which anyone's backend gets the same abilities."""

from pytest_opverify.core.backend import (
    Store,
    SupportsFallbackWatch,
    SupportsGradients,
    SupportsKernelRegistry,
    SupportsScopes,
    SupportsSeeding,
)
from pytest_opverify.core.errors import Unsupported
from pytest_opverify.core.recording import DEVICE, Observer, Recipe, SupportsRecording, Word
from pytest_opverify.core.references import (
    ModuleState,
    Operation,
    Rounding,
    SupportsModules,
    SupportsReferences,
)
from pytest_opverify.core.slots import Slot, SlotOperator, SupportsModels, SupportsSlots

__all__ = [
    "DEVICE",
    "ModuleState",
    "Observer",
    "Operation",
    "Recipe",
    "Rounding",
    "Slot",
    "SlotOperator",
    "Store",
    "SupportsFallbackWatch",
    "SupportsGradients",
    "SupportsKernelRegistry",
    "SupportsModels",
    "SupportsModules",
    "SupportsRecording",
    "SupportsReferences",
    "SupportsScopes",
    "SupportsSeeding",
    "SupportsSlots",
    "Unsupported",
    "Word",
]
