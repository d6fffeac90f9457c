"""Tensor arrays. The marker sets the mode, and it ends with the case."""

import numpy as np
import pytest

from pytest_opverify import assert_close, op_case

pytestmark = op_case(backends="paddle", dtypes=["float32", "int64"], modes="all")


def test_append_get_and_set(scope, gen):
    first, second, third = gen((10, 4)), gen((8, 12)), gen(1)
    array = scope.tensor_array("steps", [first])
    array.append(second)
    assert_close(array, [first, second])
    array[0] = third
    assert_close(scope["steps"], [third, second])


@op_case("tensor_array_to_tensor")
def test_concatenate(op, scope, gen):
    items = [gen((rows, 4)) for rows in (3, 1, 2)]
    scope.tensor_array("steps", items)
    op.run(scope, inputs={"X": "steps"}, outputs={"Out": "all", "OutIndex": "rows"})
    assert_close(scope["all"], np.concatenate(items))


def test_create_array(place, gen, dtype):
    from paddle import full, tensor

    items = [gen((10, 4)), gen(1)]
    tensors = [place.tensor(item) for item in items]
    array = tensor.create_array(dtype.name, tensors)
    assert_close([tensor.array_read(array, full([1], i, "int64")) for i in (0, 1)], items)
    for not_a_flat_list in ("text", [tensors[0], [tensors[1]]]):
        with pytest.raises(TypeError):
            tensor.create_array(dtype.name, not_a_flat_list)
