"""Cases on real Paddle, in both modes. On a GPU or XPU build they run there too."""

import numpy as np
import pytest

from pytest_opverify import assert_close, op_case

pytestmark = op_case(backends="paddle", dtypes="float32", modes="all")

EVERY_DTYPE = (
    "bool int8 int16 int32 int64 uint8 float16 bfloat16 float32 float64 complex64 complex128"
)


def refused(message):
    return pytest.raises(ValueError, match=message)


@op_case(lambda x: x, dtypes=EVERY_DTYPE, places="cpu")
# Paddle's own feed and fetch operators have no kernels for these.
@op_case(dtypes="uint16 uint32 uint64 float8_e4m3fn float8_e5m2", places="cpu", modes="eager")
def test_every_dtype_crosses_bit_for_bit(paddle, op, scope, place, dtype, gen):
    if dtype.kind == "u" and dtype.itemsize > 1 and paddle.__version__.startswith("3.0"):
        pytest.skip("Paddle 3.0 cannot make such a tensor")
    bits = np.arange(-128, 128, dtype="int8").repeat(dtype.itemsize)
    every_byte = gen(8) if dtype.kind == "b" else bits.view(dtype)
    for x in (every_byte, gen(()), gen((0, 2)), gen((2, 3)).T):
        scope["x"] = x
        for copy in (scope["x"], op(x), place.numpy(place.tensor(x))):
            assert (copy.shape, copy.dtype, copy.tobytes()) == (x.shape, dtype, x.tobytes())


@op_case(dtypes="int4", places="cpu")
def test_a_dtype_that_paddle_lacks(place, gen):
    with refused("Paddle has no dtype int4"):
        place.tensor(gen(2))


def test_the_mode_and_the_device_are_the_ids(paddle, place, scope, request):
    assert paddle.in_dynamic_mode() == ("static" not in request.node.name)
    assert paddle.device.get_device().startswith(place.kind)
    assert isinstance(scope.native, type(paddle.base.core.Scope()))


def test_by_hand(place, gen):
    x = gen(3)
    tensor = place.tensor(x)
    assert_close(place.numpy(tensor + tensor), x + x)
    assert_close(tensor * 3, 3 * x)


def test_the_native_scope_is_the_same_scope(scope, place):
    child = scope.child()
    scope.native.var("x").get_tensor().set(np.ones(2, "float32"), place.native)
    assert_close(child["x"], [1, 1])
    assert child.native.find_var("x").get_tensor().shape() == [2]
    scope.native.var("unwritten")
    with pytest.raises(AssertionError, match="'unwritten' holds no data"):
        scope["unwritten"]


@op_case("subtract", ref=np.subtract)
def test_the_tests_own_tensors_as_arguments(op, place, gen):
    op.check(place.tensor(gen(3)) * 2, gen(3))


@op_case("cast", ref=lambda x, dtype: x, dtypes=["bfloat16", "float16"])
def test_a_numpy_dtype_as_an_argument(op, gen, dtype):
    op.check(gen(5, dtype="float32"), dtype)


@op_case("cast", dtypes="bfloat16")
@pytest.mark.parametrize("spelling", ["numpy", "name", "DataType", "VarType"])
def test_a_dtype_as_an_attribute(paddle, op, scope, gen, dtype, spelling):
    target = {
        "numpy": np.float32,
        "name": "float32",
        "DataType": paddle.float32,
        "VarType": paddle.base.core.VarDesc.VarType.FP32,
    }[spelling]
    scope["x"] = x = gen(4)
    op.run(scope, {"X": "x"}, {"Out": "y"}, {"in_dtype": dtype, "out_dtype": target})
    assert_close(scope["y"], x.astype("float32"))


@op_case("relu", ref=lambda x: np.maximum(x, 0))
@op_case("paddle.nn.functional.relu", ref=lambda x: np.maximum(x, 0))
@op_case("linalg.norm", ref=np.linalg.norm)
@op_case("sum", ref=np.sum)
@op_case("mean_all", ref=np.mean)
def test_api_names(op, gen):
    op.check(gen((3, 4)))


@op_case("softmax", ref=lambda x, axis: np.exp(x) / np.exp(x).sum(axis))
def test_a_name_means_the_operator_and_not_its_torch_style_alias(op, gen):
    op.check(gen((3, 4)), axis=0)


@op_case("registry.sum", ref=sum)
@op_case("add_n", ref=sum)
def test_the_registrys_operator_of_an_api_name(op, scope, gen):
    scope["a"], scope["b"] = a, b = gen(3), gen(3)
    op.check([a, b])
    op.run(scope, {"X": ["a", "b"]}, {"Out": "y"})
    assert_close(scope["y"], a + b)


@op_case("top_k_v2")
def test_a_registry_operator_called_like_a_function(op):
    x = np.array([1.0, 3.0, 2.0])
    op.check(x, k=2, expect=([3, 2], [1, 2]))
    op.check(X=x, k=1, expect={"Out": [3], "Indices": [1]})
    with pytest.raises(AssertionError, match=r"output\.Indices differs"):
        op.check(x, k=1, expect=([3], [0]))
    with refused("got 3 inputs"):
        op(x, x, x)
    with refused("'X' is given twice"):
        op(x, X=x)


@op_case("registry.meshgrid")
def test_list_slots(op, scope, gen):
    scope["a"], scope["b"] = a, b = gen(2), gen(3)
    op.run(scope, {"X": ["a", "b"]}, {"Out": ["A", "B"]})
    assert_close([scope["A"], scope["B"]], np.meshgrid(a, b, indexing="ij"))
    with refused("the number of its outputs is not fixed"):
        op([a, b])


@op_case("layer_norm")
def test_optional_slots(op, scope, gen):
    scope["x"], scope["bias"] = x, bias = gen((2, 8)), gen(8)
    normal = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    op.run(scope, {"X": "x", "Scale": None}, {"Y": "y"}, {"epsilon": 0})
    assert_close(scope["y"], normal)
    assert list(scope) == ["bias", "x", "y"]
    op.run(scope, {"X": "x", "Bias": "bias"}, {"Y": "y", "Mean": "mean"}, {"epsilon": 0})
    assert_close([scope["y"], scope["mean"]], [normal + bias, x.mean(1)])


@op_case("assign_value", dtypes=["float64", "int64", "complex128"], places="cpu")
def test_attributes_lose_no_precision(op, gen, dtype):
    values = gen(4, low=2**60, high=2**61)
    assert_close(op(shape=np.array([4]), dtype=dtype, values=values), values, atol=0)


@op_case("add")
def test_outputs_go_to_the_scope_that_has_them(op, scope, gen):
    scope["x"] = scope["old"] = x = gen(3)
    child = scope.child()
    op.run(child, {"X": "x", "Y": "x"}, {"Out": "old"})
    op.run(child, {"X": "old", "Y": "x"}, {"Out": "new"})
    op.run(child, {"X": "x", "Y": "x"}, {"Out": "x"})
    assert_close([scope["old"], child["new"], scope["x"]], [2 * x, 3 * x, 2 * x])
    assert list(scope) == ["old", "x"]


@op_case("reshape2")
def test_setting_a_variable_leaves_its_views_alone(op, scope, gen):
    scope["x"] = x = gen(4)
    op.run(scope, {"X": "x"}, {"Out": "y"}, {"shape": (2, 2)})
    scope["x"] = gen(4)
    assert_close(scope["y"], x.reshape(2, 2))


@op_case("write_to_array")
def test_a_tensor_array_as_an_output(op, scope, gen):
    first = gen(2)
    scope.tensor_array("items", [first])
    scope["x"], scope["i"] = gen(2), np.array([1])
    op.run(scope, {"X": "x", "I": "i"}, {"Out": "items"})
    assert_close(scope["items"], [first, scope["x"]])


@op_case("clip", places="cpu")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": {}}, r"missing the required input slot 'X'.*X, Min \(optional\), Max"),
        ({"inputs": {"x": "a"}}, "unknown input slot 'x'.*Valid choices: X, Min, Max"),
        ({"inputs": {"X": ["a", "a"]}}, "takes one variable, not 2"),
        ({"inputs": {"X": []}}, "takes one variable, not 0"),
        ({"inputs": {"X": "b"}}, "unknown variable 'b'"),
        ({"outputs": {}}, "missing the required output slot 'Out'"),
        ({"outputs": {"Y": "y"}}, "unknown output slot 'Y'.*Valid choices: Out"),
        ({"attrs": {"min": 0, "maks": 1}}, "unknown attribute 'maks'.*Valid choices: min, max"),
        ({"attrs": {"min": 0}}, "missing the required attribute 'max'"),
        ({"attrs": {"min": "0", "max": 1}}, "'min' is of Paddle's type FLOAT"),
    ],
)
def test_bad_slots_and_attributes(op, scope, gen, arguments, message):
    scope["a"] = gen(2)
    right = {"inputs": {"X": "a"}, "outputs": {"Out": "y"}, "attrs": {"min": 0, "max": 1}}
    with refused(message):
        op.run(scope, **{**right, **arguments})
    assert list(scope) == ["a"]


@op_case("assign_value", places="cpu")
def test_a_retired_attribute_is_not_ignored(op, dtype):
    with refused("unknown attribute 'fp32_values'. Did you mean 'values'"):
        op(shape=[1], dtype=dtype, fp32_values=[1.0])


@op_case("abs", ref=np.abs)
def test_a_test_that_switches_mode_cannot_take_the_operator_along(paddle, op, place, gen):
    (paddle.enable_static if paddle.in_dynamic_mode() else paddle.disable_static)()
    op.check(gen(3))
    with refused("out of the mode that its id names"):
        place.tensor(gen(3))


@op_case(lambda x: np.zeros(1, "float32"), modes="static", places="cpu")
def test_a_static_result_must_come_from_the_program(op, gen):
    with pytest.raises(AssertionError, match="outside the program"):
        op(gen(1))


def test_tf32_is_off_unless_the_case_asks_and_is_restored(project, paddle):
    if not hasattr(paddle.base.core, "get_cudnn_switch"):
        pytest.skip("this build has no TF32 switches")
    project.write(
        """
        from paddle.base import core

        def switches(): return core.get_cublas_switch(), core.get_cudnn_switch()
        BEFORE = switches()

        @op_case(backends="paddle", places="cpu", dtypes="float32")
        def test_off(): assert switches() == (False, False)

        @op_case(backends="paddle", places="cpu", dtypes="float32", allow_tf32=True)
        def test_on(): assert switches() == (True, True)

        def test_restored(): assert switches() == BEFORE
        """
    )
    project.run().assert_green(3)


@op_case("registry.tensor_array_to_tensor", dtypes="float32", places="cpu", modes="eager")
def test_an_output_that_the_kernel_leaves_empty_is_none(op, gen):
    parts = [gen((2, 3)), gen((1, 3))]
    op.check(parts, axis=0, expect=(np.concatenate(parts), None))
    with pytest.raises(AssertionError, match="None"):
        op.check(parts, axis=0, expect=(np.concatenate(parts), np.array([2, 1], "int32")))


@op_case(lambda x: x, ref=np.copy, dtypes="uint32", places="cpu", modes="eager")
def test_a_dtype_that_paddle_has_no_views_of_is_explored_without(op, gen):
    op.explore(gen((3, 4)), only="layouts, sizes")
