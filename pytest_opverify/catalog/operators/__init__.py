"""The operators of the catalog, by family."""

from __future__ import annotations

from pytest_opverify.catalog.operators import (
    convolution,
    fused,
    layers,
    linalg,
    optimizers,
    pointwise,
    quantization,
    rearranging,
    sampling,
    sequences,
    structure,
    vision,
)

_BASIC_FAMILIES = {
    "elementwise": pointwise.ELEMENTWISE,
    "comparison": pointwise.COMPARISON,
    "special": pointwise.SPECIAL,
    "statistics": rearranging.STATISTICS,
    "searching": rearranging.SEARCHING,
    "manipulation": rearranging.MANIPULATION,
    "indexing": rearranging.INDEXING,
    "products": layers.PRODUCTS,
    "activations": layers.ACTIVATIONS,
    "normalisation": layers.NORMALISATION,
    "losses": layers.LOSSES,
    "convolution": convolution.CONVOLUTION,
    "creation": rearranging.CREATION,
}
FAMILIES = {
    **_BASIC_FAMILIES,
    "optimizers": optimizers.OPTIMIZERS,
    "scaling": optimizers.SCALING,
    "quantization": quantization.QUANTIZATION,
    "fused": fused.FUSED,
    "gates": fused.GATES,
    "sequences": sequences.SEQUENCES,
    "windows": convolution.WINDOWS,
    "resampling": vision.RESAMPLING,
    "detection": vision.DETECTION,
    "linalg": linalg.LINALG,
    "fourier": linalg.FOURIER,
    "random": sampling.RANDOM,
    "filling": structure.FILLING,
    "slicing": structure.SLICING,
    "counting": structure.COUNTING,
    "graphs": structure.GRAPHS,
}
BASIC = [operator.name for family in _BASIC_FAMILIES.values() for operator in family]
OPERATORS = {operator.name: operator for family in FAMILIES.values() for operator in family}
