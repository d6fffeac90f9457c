"""Operators that make a tensor from values, coordinates or a tensor array."""

from __future__ import annotations

import numpy as np

from pytest_opverify.catalog.declaration import ANY, Call, Operator, X

OPERATORS = [
    Operator("assign", np.copy, [Call(X(3, 7))], ANY, aliases="copy"),
    # The values reach the kernel as an attribute, or as Python numbers.
    Operator("assign_value", np.copy, [Call(X(2, 5))], ANY, smooth=False),
    Operator("meshgrid", lambda x, y: np.meshgrid(x, y, indexing="ij"), [Call(X(5), X(7))], ANY),
    Operator("argwhere", np.argwhere, [Call(X(4, 13))], "bool", aliases="where_index"),
    Operator(
        "tensor_array_to_tensor",
        np.concatenate,
        [Call([X(3, 7), X(2, 7)], axis=0)],
        ANY,
        smooth=False,
    ),
]
