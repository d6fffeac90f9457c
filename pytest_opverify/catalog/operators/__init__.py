"""The operators of the catalog, in a module for each family."""

from __future__ import annotations

from pytest_opverify.catalog.operators import (
    activations,
    comparison,
    convolution,
    creation,
    elementwise,
    indexing,
    losses,
    manipulation,
    normalisation,
    products,
    searching,
    special,
    statistics,
)

_MODULES = (
    *(elementwise, comparison, special, statistics, searching, manipulation, indexing, products),
    *(activations, normalisation, losses, convolution, creation),
)
FAMILIES = {module.__name__.rpartition(".")[2]: module.OPERATORS for module in _MODULES}
OPERATORS = {operator.name: operator for family in FAMILIES.values() for operator in family}
