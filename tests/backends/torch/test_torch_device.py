"""torch on a real out-of-tree device, from `tests/devices/torch_toy.cc` and `.py`."""

import re

import pytest


@pytest.fixture
def toy(project, torch_library, monkeypatch):
    monkeypatch.setenv("TOY_LIBRARY", str(torch_library))
    return project.conftest("import torch_toy")


@pytest.fixture
def modes(torch):
    """Compiled only where the device can name a compiler of its own."""
    return ("", " compiled") if hasattr(torch.compiler, "set_default_backend") else ("",)


def spawn(project, modes, *args):
    return project.spawn(f"--op-mode={'all' if len(modes) > 1 else 'eager'}", *args)


def rows(modes, results):
    return {f"{op} torch{mode} toy": result for op, result in results.items() for mode in modes}


def test_its_kernels_pass_and_a_wrong_one_fails(toy, modes):
    toy.write(
        """
        pytestmark = op_case(backends="torch", modes="all")

        @op_case("add", ref=np.add)
        def test_add(op, gen): op.check(gen(9), gen(9))

        @op_case("abs")
        def test_against_the_cpu(op, gen): op.check(gen(9))

        @op_case("relu", ref=lambda x: np.maximum(x, 0))
        def test_wrong(op, gen): op.check(gen(9, high=0))

        @op_case("sign", ref=np.sign)
        def test_waits_for_the_device(op, gen): op.check(gen(9))
        """
    )
    run = spawn(toy, modes, "-k", "toy and float32")
    right = dict.fromkeys(("add", "abs", "sign"), "verified float32")
    assert run.rows == rows(modes, {**right, "relu": "FAILED float32"})
    assert "relu on torch toy, float32: output differs in 9 of 9" in run.text
    assert run.header[-1].startswith("toy is Toy Mk 1 (torch ")
    assert "torch.__trace" not in run.text


def test_a_kernel_must_join_its_side_stream(toy, monkeypatch):
    monkeypatch.setenv("TOY_STREAMS", "1")
    toy.write(
        """
        import torch

        pytestmark = op_case(backends="torch", places="toy", dtypes="float32", ref=np.sign)

        def joins(x):
            out = x.sign()
            torch.toy.current_stream().join()
            return out

        @op_case(joins)
        @op_case("sign")
        def test_check(op, gen): op.check(gen(9))

        @op_case(joins)
        @op_case("sign")
        def test_explore(op, gen): op.explore(gen(9), only="nan")

        def second(x): return x.abs(), x.sign()

        @op_case(second, ref=lambda x: (abs(x), np.sign(x)))
        def test_later_output(op, gen): op.check(gen(9))
        """
    )
    run = toy.spawn()
    wrong = dict.fromkeys(("sign torch toy", "second torch toy"), "FAILED float32")
    assert run.rows == {"joins torch toy": "verified float32", **wrong}
    assert "another stream was still writing to it" in run.text
    assert "differs in" not in run.text


FALLBACKS = """
import torch

pytestmark = op_case(backends="torch", places="toy", dtypes="float32", modes="all")

@op_case("exp", ref=np.exp)
def test_named(op, gen): op.check(gen(5))

@op_case(lambda x: x.tanh().abs(), ref=lambda x: abs(np.tanh(x)))
def test_composite(op, gen): op.check(gen(5))

@op_case(lambda x: x.cpu().abs(), ref=np.abs)
def test_moved(op, gen): op.check(gen(5))

@op_case(lambda x: x.abs() if torch.ones(3).sum() else None, ref=np.abs, modes="eager")
def test_helper_on_the_cpu(op, gen): op.check(gen(5))

@op_case(modes="eager")
def test_by_hand(place, gen):
    x = gen(5)
    assert_close(place.tensor(x).sin(), np.sin(x))
"""


def expected(modes, falling):
    return {
        **rows(modes, dict.fromkeys(("exp", "composite", "moved"), falling)),
        "by_hand torch toy": falling,
        "helper_on_the_cpu torch toy": "verified float32",
    }


@pytest.mark.parametrize("written_in", ["c++", "python"])
def test_a_missing_kernel_is_caught_in_both_modes(toy, modes, monkeypatch, written_in):
    if written_in == "python":
        monkeypatch.setenv("TOY_PYTHON_FALLBACK", "1")
    run = spawn(toy.write(FALLBACKS), modes)
    assert run.rows == expected(modes, "FAILED float32"), run.text
    for mode in modes:
        title = f"composite on torch toy, float32{mode and ','}{mode}"
        assert f"{title} fell back: aten::tanh ran on the CPU" in run.text
    assert "moved on torch toy, float32 fell back: a result lies on cpu, not on toy" in run.text
    assert "profiler_start" not in run.text


def test_an_allowed_fallback_is_named_and_not_verified(toy, modes):
    run = spawn(toy.write(FALLBACKS), modes, "-o", "op_allow_fallback=true")
    assert (run.code, run.rows) == (0, expected(modes, "fell back float32"))
    assert "fell back: 1 case (aten::sin ran on the CPU)" in run.summary


def test_under_the_users_own_profiler_a_case_is_not_verified(toy, modes):
    toy.write(
        """
        import torch

        pytestmark = op_case("abs", ref=np.abs, backends="torch", places="toy", dtypes="float32",
                             modes="all")

        @pytest.fixture
        def profiled():
            with torch.autograd.profiler.profile():
                yield

        def test_a(op, gen, profiled): op.check(gen(5))

        def test_b(op, gen): op.check(gen(5))
        """
    )
    halves = "verified float32(1/2); unchecked float32(1/2)"
    assert spawn(toy, modes).rows == rows(modes, {"abs": halves})


def test_the_second_device(toy):
    toy.write(
        """
        import torch

        pytestmark = op_case(backends="torch", dtypes="float32", ref=np.abs)

        @op_case(torch.abs)
        def test_there(op, gen):
            assert torch.toy.current_device() == 1
            op.check(gen(5))

        @op_case(lambda x: x.abs().to("toy:0"))
        def test_elsewhere(op, gen): op.check(gen(5))

        @pytest.fixture(scope="module", autouse=True)
        def restored():
            yield
            assert torch.toy.current_device() == 0
        """
    )
    run = toy.spawn("--op-place=toy:1,toy:2")
    assert run.having("passed") == ["test_there[torch-toy:1-float32]"], run.text
    assert "a result lies on toy:0, not on toy:1" in run.text
    assert "torch finds 2 toy devices, so there is no toy:2" in run.text
    assert run.devices[0].startswith("toy:1 is Toy Mk 2")
    assert "ERROR at teardown" not in run.text


def test_a_device_that_a_later_directory_registers_is_found(toy):
    test = "@op_case('abs', backends='torch', dtypes='float32')\ndef test_a(): pass"
    toy.conftest().conftest("import torch_toy", name="b/conftest")
    run = toy.write(test, name="a/test_a").write(test, name="b/test_b").spawn("-k", "toy")
    assert run.ids == ["test_a[torch-toy-float32]"]


def test_it_keeps_the_contract(toy):
    run = toy.spawn("--pyargs", "pytest_opverify.contract", "--op-backend=torch", "--op-place=toy")
    assert run.summary[-1] == f"cases: {len(run.ids)} verified", run.text


@pytest.mark.parametrize("has_views", [True, False])
def test_exploring_on_the_device(toy, monkeypatch, has_views):
    if not has_views:
        monkeypatch.setenv("TOY_WITHOUT_VIEWS", "1")
    toy.write(
        """
        @op_case("abs", ref=np.abs, backends="torch", places="toy", dtypes="float32")
        @op_case("relu", backends="torch", places="toy", dtypes="float32")
        def test_it(op, gen): op.explore(gen((2, 3), low=0), budget=30)
        """
    )
    run = toy.spawn()
    assert run.rows == {"abs torch toy": "verified float32", "relu torch toy": "FAILED float32"}
    assert re.search("samples failed: .*negative", run.text)
    assert ("torch on toy has no strided views" in run.text) != has_views


def test_work_in_another_thread_is_not_verified_since_its_fallback_is_not_seen(toy):
    toy.write(
        """
        from concurrent.futures import ThreadPoolExecutor

        pytestmark = op_case(backends="torch", places="toy", dtypes="float32")

        @op_case("exp", ref=np.exp)
        def test_checks(op, gen):
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(op.check, [gen(20) for _ in range(12)]))

        def test_by_hand(place, gen):
            x = gen(20)
            with ThreadPoolExecutor(1) as pool:
                pool.submit(lambda: assert_close(place.tensor(x).sin(), np.sin(x))).result()

        @op_case("abs", ref=np.abs)
        def test_afterwards(op, gen): op.check(gen(20))
        """
    )
    run = toy.spawn()
    assert run.rows == {
        "exp torch toy": "unchecked float32",
        "by_hand torch toy": "unchecked float32",
        "abs torch toy": "verified float32",
    }
    assert "a fallback in another thread than the test's would go unseen" in run.text
