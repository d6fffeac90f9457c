"""A custom operator is held to its schema and its fake kernel."""

import pytest

OPERATORS = """
import functools
import torch

pytestmark = op_case(backends="torch", places="cpu", dtypes="float32", ref=lambda x, **_: x)
library = torch.library.Library("held", "DEF")

def define(name, kernel, fake=None, key="CPU", schema="(Tensor x) -> Tensor"):
    library.define(name + schema)
    library.impl(name, kernel, key)
    if fake:
        torch.library.register_fake(f"held::{name}", fake, lib=library)
    return f"held::{name}"

def custom(name, fake=None):
    made = torch.library.custom_op(
        f"own_held::{name}", lambda x: x.clone(), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    if fake:
        made.register_fake(fake)
    return made

def through_numpy(x): return torch.from_numpy(x.numpy().copy())
def half(x): return x.new_empty(x.shape, dtype=torch.float16)
def unknown_length(x): return x.new_empty(torch.library.get_ctx().new_dynamic_size(), 11)

define("several", torch.clone, half)
define("several.by", *[lambda x, n: x.clone()] * 2, schema="(Tensor x, int n) -> Tensor")
define("overload", torch.clone, half)
KERNELS = dict(
    right=define("right", torch.clone, torch.empty_like),
    right_without_fake=define("bare", through_numpy),
    right_composite=define("composite", through_numpy, key="CompositeExplicitAutograd"),
    right_custom=custom("right", lambda x: torch.empty_like(x)),
    right_custom_without_fake=custom("bare"),
    right_unknown_length=custom("unknown", unknown_length),
    right_overload=functools.partial(torch.ops.held.several, n=1),
    wrong_overload=torch.ops.held.several,
    wrong_dtype=torch.ops.held.overload.default,
    wrong_alias=define("alias", lambda x: x.view(x.shape)),
    wrong_shape=custom("shape", lambda x: x.new_empty(3)),
    wrong_strides=custom("strides", lambda x: x.new_empty(11, 3).T),
    wrong_raising=custom("raising", lambda x: x.no_such_method()),
)
for name, kernel in KERNELS.items():
    for check in ("check", "explore"):
        def test(op, gen, check=check):
            getattr(op, check)(gen((3, 11)), **({"only": "nan"} if check == "explore" else {}))
        globals()[f"test_{name}_{check}"] = op_case(kernel)(test)
del test

@op_case(define("mutating", lambda x: x.mul_(2).clone()), ref=lambda x: 2 * x, inplace=True)
def test_wrong_mutation(op, gen): op.check(gen(5))

@op_case(
    define("doubling", lambda x: (x.mul_(2), None)[1], schema="(Tensor(a!) x) -> ()"),
    ref=lambda x: 2 * x,
    inplace=True,
)
def test_right_mutation(op, gen): op.check(gen(5))

@op_case("held::right", dtypes=["float8_e4m3fn", "bfloat16", "uint16", "complex64", "bool"])
def test_right_dtypes(op, gen): op.check(gen(50))

@op_case(KERNELS["wrong_shape"])
def test_wrong_in_check_grad(op, gen): op.check_grad(gen(5), backward=lambda grad, x: grad)

FAKED = []

@op_case(custom("counted", lambda x: (FAKED.append(x.shape), torch.empty_like(x))[1]))
def test_right_once_for_a_signature(op, gen):
    op.check(gen(5))
    once = len(FAKED)
    op.check(gen(5))
    op.explore(gen(5), backward=lambda grad, x: grad.clone())
    assert len(FAKED) == once > 0
    op.check(gen(6))
    assert len(FAKED) > once
"""


@pytest.mark.usefixtures("torch")
def test_each_wrong_registration_fails_and_no_other(project):
    run = project.write(OPERATORS).spawn("-W", "error", "--tb=line")
    expected = {name: "failed" if "wrong" in name else "passed" for name in run.ids}
    assert run.outcomes == expected and len(expected) == 35, run.text
    assert "breaks its schema: RuntimeError: Argument x is not defined as mutable" in run.text
    assert "finds the operator's fake kernel wrong" in run.text


@pytest.mark.usefixtures("torch")
def test_other_operators_do_not_import_the_compiler(project):
    project.write(
        """
        import sys

        @op_case("aten::tanh", ref=np.tanh, backends="torch", places="cpu", dtypes="float32")
        def test_it(op, gen):
            op.check(gen(5))
            assert "torch._dynamo" not in sys.modules
        """
    ).spawn().assert_green(1)
