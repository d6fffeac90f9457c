"""The operators of the catalog, by family."""

from __future__ import annotations

from pytest_opverify.catalog.operators import layers, pointwise, rearranging

FAMILIES = {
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
    "convolution": layers.CONVOLUTION,
    "creation": rearranging.CREATION,
}
OPERATORS = {operator.name: operator for family in FAMILIES.values() for operator in family}
