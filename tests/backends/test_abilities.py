"""An outside backend, written as the manual shows, can do what the built-in ones can."""

import re

import pytest


@pytest.fixture
def manual(project, root):
    """A project with the code of docs/backends.md, in which one text may be replaced."""
    blocks = re.findall(r"```python\n(.*?)```", (root / "docs/backends.md").read_text(), re.S)
    conftest = "".join(block for block in blocks if block.startswith("# conftest.py"))
    assert not re.search(r"\b_[a-z]", conftest), "the manual needs no private name"
    project.write("".join(block for block in blocks if not block.startswith("# conftest.py")))

    def written(old="", new=""):
        assert old in conftest
        return project.conftest(conftest.replace(old, new, 1))

    return written


def test_it_gets_gradient_checks_fallback_detection_and_coverage(manual):
    run = manual().run("--op-place=npu", "--op-coverage")
    assert list(run.outcomes.values()) == ["passed", "passed", "failed"]
    assert "exp on acme npu, float32 fell back: exp ran on the CPU" in run.text
    assert re.search(r"acme +npu +1/2 \(50%\) +1/1 \(100%\)", run.text), run.text
    assert re.search(r"never verified on acme npu:\n +cube +float32", run.text)


def test_its_wrong_gradient_is_caught_and_blamed_on_the_gradient_kernel(manual):
    run = manual("2 * x.data", "3 * x.data").run("--op-place=npu", "--op-coverage")
    assert run.outcomes["test_square_gradient[acme-npu-float32]"] == "failed"
    assert re.search(r"failing on acme npu:\n +square_grad +float32", run.text), run.text


def test_its_allowed_fallback_is_not_verified(manual):
    run = manual().run("--op-place=npu", "-o", "op_allow_fallback=true")
    assert (run.code, run.rows["exp acme npu"]) == (0, "fell back float32")


def test_its_doubt_leaves_a_case_unchecked(manual):
    start = "    def registered_kernels("
    doubt = "    def bind_function(self, f, place, mode): place.add_doubt('unseen'); return f\n"
    run = manual(start, doubt + start).run("--op-place=cpu")
    assert set(run.rows.values()) == {"unchecked float32"}


def test_it_keeps_the_contract(manual):
    run = manual().run("--pyargs", "pytest_opverify.contract", "--op-backend=acme")
    assert run.code == 0, run.text
    for test in ("reorder", "fallback_watch", "kernel_registry"):
        assert run.rows[f"{test} acme npu"] == "verified float32"


def test_an_ability_without_its_method_is_refused(manual):
    run = manual("def differentiate", "def diferentiate").run()
    assert run.code != 0 and re.search("abstract class FullAcme.*differentiate", run.text)


OWN_SCOPES = """
from pytest_opverify.backends import Slot, SupportsScopes, SupportsSlots

class Table(dict):
    native = property(lambda self: self)
    names, get, erase = lambda self: list(self), dict.__getitem__, dict.__delitem__
    set = set_array = dict.__setitem__

    def child(self): return Table()
    def is_array(self, name): return isinstance(self[name], list)
    def pack(self, array): return Box(array.copy(), "npu")
    def unpack(self, tensor, name): return tensor.data.copy()

class Scale:
    name = "scale"
    inputs, outputs, attrs = (Slot("X", True),), (Slot("Out", True),), (Slot("by", True),)

    def run(self, scope, mode, inputs, outputs, attrs):
        tensor = scope.store_of(inputs["X"]).get(inputs["X"])
        scope.write(outputs["Out"], tensor.data * attrs["by"])

    def run_backward(self, scope, mode, inputs, outputs, attrs, incoming, wanted):
        scope.write("dx", scope[incoming[outputs["Out"]]] * attrs["by"])
        return {inputs["X"]: "dx"}

class Acme(Acme, SupportsScopes, SupportsSlots):
    def new_store(self, place): return Table()
    def slot_operator(self, name): return Scale() if name == "scale" else None
"""


def test_its_own_scopes_and_slot_operators(project):
    project.conftest(OWN_SCOPES, acme=True).write(
        """
        pytestmark = op_case("scale", ref=lambda x, by: x * by, backends="acme", dtypes="float32")

        def test_run(op, scope, gen):
            scope["x"] = x = gen(20)
            op.run(scope, {"X": "x"}, {"Out": "y"}, {"by": 2})
            assert type(scope.native).__name__ == "Table" and "y" in scope.native
            assert_close(scope["y"], 2 * x)

        def test_gradient(op, gen): op.check_grad(gen(20), by=3)
        """
    )
    assert project.run("--op-place=npu").summary[-1] == "cases: 2 verified"
    contract = project.run(
        "--pyargs", "pytest_opverify.contract", "--op-backend=acme", "-k", "scope"
    )
    assert contract.code == 0, contract.text


DRAWS = {"numpy": "np.random.random()", "torch": "torch.rand(())", "paddle": "paddle.rand([])"}


@pytest.mark.parametrize("backend", DRAWS)
def test_a_case_seeds_its_framework_before_the_fixtures(project, request, backend):
    if backend != "numpy":
        request.getfixturevalue(backend)
    seed = {"numpy": "np.random.seed", "torch": "torch.manual_seed", "paddle": "paddle.seed"}
    project.write(
        f"""
        import {backend}
        pytestmark = op_case(backends="{backend}", places="cpu", dtypes="float32")

        @pytest.fixture
        def own_seed(): {seed[backend]}(5)

        def test_a(): print("\\ndrew", {DRAWS[backend]}.__float__())
        def test_b(): print("\\ndrew", {DRAWS[backend]}.__float__())
        def test_own(own_seed): print("\\ndrew", {DRAWS[backend]}.__float__())
        """
    )

    def drawn(*flags):
        return re.findall(r"^drew (.*)", project.run("-s", *flags).text, re.M)

    (a, b, own), (other_a, _, other_own) = drawn(), drawn("--op-seed=1")
    assert len({a, b, other_a}) == 3 and own == other_own
    assert drawn("-k", "test_b") == [b]


@pytest.mark.usefixtures("onnxruntime")
def test_a_case_seeds_each_session_of_onnx_runtime_and_numpy_for_references(project):
    project.write(
        """
        @op_case("RandomUniform", backends="onnxruntime", places="cpu", dtypes="float32")
        def test_a(op): print("\\ndrew", *op(shape=[1]), *op(shape=[1]), np.random.random())
        """
    )
    first, again, other = (
        re.search(r"^drew (.*)", project.run("-s", f"--op-seed={seed}").text, re.M)[1].split()
        for seed in (0, 0, 1)
    )
    assert first == again and len({*first, *other}) == 6
