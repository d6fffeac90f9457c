"""What a Paddle operator has beyond dense results: declarations, saved outputs, LoD and rows."""

import collections

import numpy as np
import pytest

from pytest_opverify import assert_close, op_case

pytestmark = op_case(backends="paddle", places="cpu", dtypes="float32", modes="all")


def declaring(shape):
    def kernel(x):
        import paddle

        y = x * 2
        if isinstance(y, paddle.pir.Value):
            y.set_type(paddle.pir.create_shaped_type(y.type(), shape))
        return y

    return kernel


@op_case(declaring([-1, 4]), ref=lambda x: 2 * x, modes="static")
def test_an_open_length_matches_any(op, gen):
    op.check(gen((3, 4)))


@op_case(declaring([-1, 5]), modes="static")
@op_case(declaring([-1]), modes="static")
def test_a_wrong_declared_shape(op, gen):
    with pytest.raises(AssertionError, match=r"declares the shape \[-1.*gives \[3, 4\]"):
        op(gen((3, 4)))


@op_case(modes="static")
@pytest.mark.parametrize("wrong", ["", "shape", "dtype"])
def test_declarations_in_the_old_ir(paddle, place, gen, wrong):
    from pytest_opverify.backends.paddle.runtime import Graph
    from pytest_opverify.backends.paddle.tensors import Misdeclared, var_type

    x = gen(3)
    with paddle.pir_utils.OldIrGuard():
        graph = Graph(place)
        with graph.building():
            y = graph.feed(x) * 2
        y.desc.set_shape([4 if wrong == "shape" else 3])
        y.desc.set_dtype(var_type("float64" if wrong == "dtype" else "float32"))
        if not wrong:
            return assert_close(graph.fetch([y]), [2 * x])
        with pytest.raises(Misdeclared, match=f"declares the {wrong}"):
            graph.fetch([y])


@op_case("registry.solve", modes="static")
def test_a_registry_operators_declaration(paddle, op, gen):
    if not paddle.__version__.startswith("3.3"):
        pytest.skip("it takes a defect of Paddle 3.3")
    matrices = np.stack([np.eye(3)] * 2)
    op.check(matrices, y := gen((2, 3, 1)), expect=y)
    with pytest.raises(AssertionError, match=r"shape \[2, 3, 3\] .* of solve.* gives \[2, 3\]"):
        op(matrices, gen((2, 3)))


@op_case("reshape2", modes="static")
def test_no_shape_is_declared_that_a_tensor_gives(op, gen):
    op.check(x := gen(6), np.int32([2, 3]), shape=[3, 2], expect=x.reshape(2, 3))


@op_case("registry.where", ref=np.where, modes="static")
def test_a_gradient_is_declared_like_its_variable(op, gen):
    op.check_grad(np.arange(4) < 2, gen(4), gen(4))


def normalised(x, epsilon=1e-5):
    mean, variance = x.mean(1), x.var(1)
    return (x - mean[:, None]) / np.sqrt(variance[:, None] + epsilon), mean, variance


Saved = collections.namedtuple("Saved", "Variance Y")


@op_case("registry.layer_norm", dtypes="float64")
@pytest.mark.parametrize(
    "form",
    [
        lambda y, mean, variance: y,
        lambda y, mean, variance: (y, None, variance),
        lambda y, mean, variance: {"Mean": mean, "Y": y},
        lambda y, mean, variance: Saved(variance, y),
    ],
)
def test_saved_outputs_come_as_the_reference_has_them(op, gen, form):
    op = op.using(ref=lambda x, epsilon=1e-3: form(*normalised(x, epsilon)))
    op.check_grad(gen((3, 4)), epsilon=1e-3)


@op_case("registry.layer_norm", ref=normalised)
def test_a_wrong_saved_output(op, gen):
    y, mean, variance = normalised(x := gen((3, 4)))
    op.explore(x, only="sizes", budget=4)
    with pytest.raises(AssertionError, match=r"Variance.* differs"):
        op.check(x, expect={"Y": y, "Mean": mean, "Variance": variance * 4 / 3})
    with pytest.raises(ValueError, match="Did you mean 'Mean'"):
        op.check(x, expect={"Y": y, "mean": mean})


@op_case("registry.unique")
def test_a_tuple_of_the_required_outputs_skips_optional_ones_between(op):
    x, attrs = np.array([2.0, 2, 5]), {"dtype": np.int64}
    op.check(x, **attrs, expect=([2, 5], [0, 0, 1]))
    attrs |= {"is_sorted": True, "return_inverse": True, "return_counts": True}
    op.check(x, **attrs, expect=([2, 5], None, [0, 0, 1], [2, 1]))


@op_case("registry.split", ref=lambda x, num: np.split(x, num))
def test_a_list_output_is_as_long_as_the_references(op, gen):
    op.check_grad(gen(6), num=3)


def sequences(paddle, place, x, lengths=(2, 3)):
    return paddle.base.create_lod_tensor(x, [list(lengths)], place.native)


def pooled(x, pooltype="SUM"):
    return np.stack([x[:2].sum(0), x[2:].sum(0)])


def pool(x):
    import paddle

    return paddle._C_ops.sequence_pool(x, False, "SUM", 0.0)


@op_case("sequence_pool", ref=pooled)
@op_case(pool, ref=pooled)
@pytest.mark.filterwarnings("ignore:Tensor do not have")
def test_a_lod_tensor_as_an_argument(paddle, op, place, gen):
    x, attrs = gen((5, 3)), {"pooltype": "SUM"} if "sequence_pool" in repr(op) else {}
    tensor = sequences(paddle, place, x)
    assert_close(op(tensor, **attrs), pooled(x))
    op.check_grad(tensor, **attrs)
    op.using(ref=None).check_grad(tensor, **attrs)
    op.explore(tensor, **attrs, only="sizes, layouts", skip="empty", budget=3)
    with pytest.raises(AssertionError, match="differs"):
        op.check(sequences(paddle, place, x, (3, 2)), **attrs)


@op_case("registry.gru", dtypes="float64")
def test_a_backward_gets_the_lod_that_its_forward_saved(paddle, op, place, gen):
    op.check_grad(sequences(paddle, place, gen((5, 3))), Weight=gen((1, 3)))


@op_case("sequence_softmax")
def test_a_scope_keeps_the_lod(paddle, op, scope, place, gen):
    scope["x"] = sequences(paddle, place, x := gen((5, 1)))
    op.run(scope, {"X": "x"}, {"Out": "y"})
    parts = np.split(np.exp(x), [2])
    assert_close(scope["y"], np.concatenate([part / part.sum() for part in parts]))
    assert scope.native.find_var("y").get_tensor().lod() == [[0, 2, 5]]
    scope["y"] = x
    assert scope.native.find_var("y").get_tensor().lod() == []


def selected(paddle, place, rows, values):
    tensor = paddle.base.core.SelectedRows(rows, 4)
    tensor.get_tensor().set(np.float32(values), place.native)
    return tensor


@op_case("scale")
def test_selected_rows_go_in_and_come_out(paddle, op, scope, place):
    scope["x"] = selected(paddle, place, [3, 1, 3], [[1], [2], [4]])
    op.run(scope, {"X": "x"}, {"Out": "y"}, {"scale": 2})
    assert_close(scope["y"], [[0], [4], [0], [10]])
    assert scope.native.find_var("y").get_selected_rows().rows() == [3, 1, 3]
    scope["y"] = np.ones(2)
    op.run(scope, {"X": "x"}, {"Out": "y"})
    assert_close(scope["y"], [[0], [2], [0], [5]])
    with pytest.raises(AssertionError, match="each row below its height"):
        scope["x"] = selected(paddle, place, [4], [[1]])


@op_case("lookup_table_v2", ref=lambda ids, w, is_sparse: w[ids])
def test_a_sparse_gradient_by_slots(op, gen):
    op.check_grad(np.array([4, 0, 4]), gen((5, 3)), is_sparse=True)
    with pytest.raises(AssertionError, match="gradient of argument 1"):
        op.check_grad(np.array([1, 1]), gen((2, 1)), is_sparse=True, expect=[[0], [1]])


@op_case("embedding", ref=lambda ids, w, sparse: w[ids])
def test_a_sparse_gradient_of_a_function(op, gen):
    op.check_grad(np.array([4, 0, 4]), gen((5, 3)), sparse=True)


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(x))


@op_case("registry.elu", ref=elu, dtypes="float64")
def test_the_reference_gets_an_attribute_as_paddle_holds_it(op, gen):
    op.check_grad(x := gen(8), alpha=0.3)
    op.check(x, alpha=np.float64(0.3))
    with pytest.raises(AssertionError, match="differs"):
        op.using(ref=lambda x, alpha: elu(x, alpha + 1e-10)).check(x, alpha=0.3)
    with pytest.raises(AssertionError, match=r"hold alpha=0\.3"):
        op.check(x, alpha=0.3, expect=elu(x, 0.3))


@op_case("registry.layer_norm", ref=normalised, dtypes="float64")
def test_so_it_does_its_own_default(op, gen):
    op.check(gen((3, 4), low=0, high=0.01))


@op_case("elu", ref=elu, dtypes="float64")
def test_a_functions_failure_names_the_number(op, gen):
    op.check(x := gen(8), alpha=float(np.float32(0.3)))
    with pytest.raises(AssertionError, match=r"hold alpha=0\.3 as a float32"):
        op.check(x, alpha=0.3)
