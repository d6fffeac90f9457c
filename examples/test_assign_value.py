"""An operator with attributes and no input. `gen` never gives all zeros, in any dtype."""

from pytest_opverify import op_case

pytestmark = op_case(
    backends="paddle", dtypes=["float32", "int32", "int64", "bool"], modes=["eager", "static"]
)


@op_case("assign_value")
def test_assign_value(op, gen, dtype):
    values = gen((2, 5))
    op.check(shape=values.shape, dtype=dtype, values=values, expect=values)


@op_case("assign")
def test_assign(op, gen):
    values = gen((2, 5))
    op.check(values, expect=values)
