"""Operators of the user's own: whose they are, how they run, and what they are called."""

import shutil

import pytest

LAYERS = """
import {framework}

pytestmark = op_case(places="cpu", dtypes="float32")

class Twice({framework}.autograd.{base}):
    @staticmethod
    def forward(context, x): return 2 * x

    @staticmethod
    def backward(context, grad): return 2 * grad

class Thrice({framework}.autograd.{base}):
    @staticmethod
    def forward(context, x): return 3 * x

    @staticmethod
    def backward(context, grad): return 2 * grad

@op_case(Twice{suffix}, ref=lambda x: 2 * x)
@op_case(Thrice{suffix}, ref=lambda x: 3 * x)
def test_it(op, gen): op.check_grad(gen((3, 11)))
"""


@pytest.mark.parametrize(("framework", "base"), [("torch", "Function"), ("paddle", "PyLayer")])
@pytest.mark.parametrize(
    ("suffix", "variants"), [("", ["Twice", "Thrice"]), (".apply", ["apply1", "apply2"])]
)
def test_a_layer_runs_on_its_framework_under_its_own_name(
    project, request, framework, base, suffix, variants
):
    request.getfixturevalue(framework)
    run = project.write(LAYERS.format(framework=framework, base=base, suffix=suffix)).run()
    assert run.rows == {
        f"Twice {framework} cpu": "verified float32",
        f"Thrice {framework} cpu": "FAILED float32",
    }
    assert run.ids == [f"test_it[{framework}-cpu-float32-{variant}]" for variant in variants]


NAMED = """
import torch

pytestmark = op_case(places="cpu", dtypes="float32", ref=np.negative)

@torch.library.custom_op("own::copy", mutates_args=())
def copy(x: torch.Tensor) -> torch.Tensor: return x.clone()

class Same(torch.autograd.Function):
    @staticmethod
    def forward(context, x): return x.clone()

@op_case(copy)
def test_copy(op, gen): op.check(gen(3))

@op_case({"torch": Same.apply, "numpy": np.positive})
def test_same(op, gen): op.check(gen(3))
"""
COPY, SAME = "test_copy[torch-cpu-float32]", "test_same[torch-cpu-float32]"
NAMES = {"own::copy": COPY, "copy": COPY, "Same": SAME}


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("name", NAMES)
def test_each_name_selects(project, name):
    run = project.write(NAMED).run(f"--op-name={name}", "--op-backend=torch")
    assert run.ids == [NAMES[name]]
    assert list(run.rows) == ["own::copy torch cpu" if NAMES[name] == COPY else "Same torch cpu"]


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("name", NAMES)
def test_each_name_matches_in_known_failures(project, name):
    (project.path / "known.toml").write_text(f'[[xfail]]\noperator = "{name}"\nreason = "why"\n')
    assert project.write(NAMED).run("--op-expect=known.toml").having("xfail") == [NAMES[name]]


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("name", ["CustomOpDef", "apply"])
def test_a_name_that_all_of_a_kind_share_selects_nothing(project, name):
    project.write(NAMED).run(f"--op-name={name}").assert_refused("unknown operator")


SCALE = """
#include "paddle/extension.h"

std::vector<paddle::Tensor> Scale(const paddle::Tensor& x, float factor) {
  auto y = paddle::empty_like(x);
  for (int64_t i = 0; i < x.numel(); i++) y.data<double>()[i] = factor * x.data<double>()[i];
  return {y};
}

PD_BUILD_OP(my_scale).Inputs({"X"}).Outputs({"Y"}).Attrs({"factor: float"})
    .SetKernelFn(PD_KERNEL(Scale));
"""


@pytest.mark.usefixtures("paddle")
def test_a_paddle_operator_in_cpp_is_paddles(project):
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    (project.path / "scale.cc").write_text(SCALE)
    project.write(
        """
        import os
        from paddle.utils.cpp_extension import load

        extension = load("scale", ["scale.cc"], build_directory=os.getcwd())
        pytestmark = op_case(extension.my_scale, places="cpu", dtypes="float64")

        @op_case(ref=lambda x, factor: np.float32(factor) * x)
        def test_rounded(op, gen): op.check(gen(9), factor=0.1)

        @op_case(ref=lambda x, factor: factor * x)
        def test_unrounded(op, gen): op.check(gen(9), factor=0.1)
        """
    )
    assert project.spawn().outcomes == {
        "test_rounded[paddle-cpu-float64]": "passed",
        "test_unrounded[paddle-cpu-float64]": "failed",
    }
