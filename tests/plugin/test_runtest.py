"""Green means verified, and a failure says what to do next."""

import re

import pytest

ONE = 'op_case(np.negative, dtypes="float32", places="cpu")'


def test_the_cpu_case_of_a_test_against_the_cpu_skips(project):
    project.write(
        """
        pytestmark = op_case(np.negative, dtypes="float32", places="cpu, gpu")

        def test_a(op, gen): op.check(gen(3))

        def test_b(op, gen):
            op.check(gen(3))
            op.check(np.ones(3), expect=np.ones(3))
        """
    )
    run = project.run("-rs", "--op-place=cpu")
    assert list(run.outcomes.values()) == ["skipped", "failed"]
    assert any("nothing to compare with" in line for line in run.summary)
    assert re.search(r"SKIPPED \[1\] test_it.py:\d+: nothing to compare", run.text)


def test_without_a_reference_a_device_is_compared_with_the_cpu(project):
    project.conftest(acme=True).write(
        """
        @op_case("twice", backends="acme", dtypes="float32")
        @op_case("skewed", backends="acme", dtypes="float32")
        def test_a(op, gen): op.check(gen(3))
        """
    )
    assert project.run("--op-place=cpu,gpu,xpu", "--op-redirect=xpu=cpu").outcomes == {
        "test_a[acme-cpu-float32-twice]": "skipped",
        "test_a[acme-gpu-float32-twice]": "passed",
        "test_a[acme-xpu_on_cpu-float32-twice]": "skipped",
        "test_a[acme-cpu-float32-skewed]": "skipped",
        "test_a[acme-gpu-float32-skewed]": "failed",
        "test_a[acme-xpu_on_cpu-float32-skewed]": "skipped",
    }


@pytest.mark.parametrize(
    ("body", "outcome", "totals"),
    [
        ("op(gen(3))", "failed", "0 verified, 1 failed"),
        ("y = op(np.ones(3)); print(y)", "failed", "0 verified, 1 failed"),
        ("np.allclose(op(gen(3)), 0)", "failed", "0 verified, 1 failed"),
        ("pass", "failed", "0 verified, 1 failed"),
        ("assert op(gen(3)).shape == (3,)", "passed", "0 verified, 1 unchecked"),
        ("np.testing.assert_equal(op(np.ones(1)), -1)", "passed", "0 verified, 1 unchecked"),
        ("helper(op(gen(3)))", "passed", "0 verified, 1 unchecked"),
        ("x = gen(3); assert_close(x, x)", "passed", "0 verified, 1 unchecked"),
        ("assert_close([], [])", "passed", "0 verified, 1 unchecked"),
        ("assert_close(np.int8(1), 1)", "passed", "0 verified, 1 unchecked"),
        (
            "pytest.raises(AssertionError, op.check, gen(2), expect=1)",
            "passed",
            "0 verified, 1 unch",
        ),
        ("x = gen(3); assert_close(op(x), -x)", "passed", "1 verified"),
        ("op.check(np.ones(3, 'int8'), expect=[-1] * 3)", "failed", "0 verified, 1 failed"),
    ],
)
def test_only_a_comparison_in_the_cases_dtype_counts(project, body, outcome, totals):
    run = project.write(f"def helper(y): pass\n@{ONE}\ndef test_a(op, gen):\n    {body}").run()
    assert list(run.outcomes.values()) == [outcome]
    assert run.summary[-1].startswith(f"cases: {totals}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lambda x: x.data, backends='acme', places='gpu'", "NumPy array on the host"),
        ("lambda x: memoryview_like(x), places='cpu'", "but the case runs on the numpy backend"),
        ("lambda x: None, places='cpu'", "output is None, expected one array"),
    ],
)
def test_a_result_from_elsewhere_fails(project, arguments, message):
    project.conftest(acme=True).write(
        f"""
        class memoryview_like:
            def __init__(self, x): self.x = x
            def __array__(self): return self.x

        @op_case({arguments}, ref=lambda x: x, dtypes="float32")
        def test_a(op, gen): op.check(gen(3))
        """
    )
    run = project.run()
    assert list(run.outcomes.values()) == ["failed"]
    assert message in run.text


WRONG = """
def kernel(x):
    y = x.copy()
    y[1, 2] += 1
    return x, y

@op_case(kernel, ref=lambda x: (x, x), dtypes=["float32", "int8"])
@pytest.mark.parametrize("text", ["it's $(touch pwned) `touch pwned`;a::b", "plain"])
def test_a(op, gen, text):
    op.check(gen((2, 3)))
"""


def test_a_failure_says_what_differs_and_hides_our_frames(project):
    project.write(
        """
        @op_case(lambda x: x + np.float32([0, 0, 2**-10]), ref=lambda x: x, dtypes="float32")
        def test_shift(op):
            op.check(np.ones(3))
        """
    )
    run = project.run("--op-place=cpu", "--tb=long")
    lines = [" ".join(line[1:].split()) for line in run.text.splitlines() if line[:2] == "E "]
    assert lines == [
        "AssertionError: shift on numpy cpu, float32: output differs in 1 of 3 elements "
        "(33.3%; compared exactly, as it only moves or selects)",
        "index actual expected ulp",
        "(2,) 1.0009766 1.0 8192",
        "call: shift(float32 (3,) strides (1,))",
    ]
    assert "pytest_opverify/" not in run.text


@pytest.mark.parametrize(
    ("ini", "flags"),
    [
        ("", []),
        ("", ["-p", "xdist.plugin", "-n1"]),
        ("op_place = gpu\nop_dtype = int8\nop_name = other", ["--op-name=kernel"]),
        ("", ["--op-place=xpu", "--op-redirect=xpu=cpu"]),
    ],
)
def test_the_rerun_command_reruns_just_that_case(project, ini, flags):
    project.ini(ini).write(WRONG, name="-sub dir/test_it")
    if ini:
        flags = [*flags, "--op-place=cpu", "--op-dtype=floating"]
    run = project.spawn("--op-seed=7", *flags)
    command = re.search(r"^pytest .*float32-it.*", run.text, re.M)[0]
    row = re.search(r"^E +\(1, 2\).*", run.text, re.M)[0]

    again = project.shell(command)
    assert re.search(r"= 1 failed in", again.text), again.text
    assert row in again.text
    assert not (project.pytester.path / "pwned").exists()


@pytest.mark.parametrize(
    "body",
    [
        "gen(2, dtype='float17')",
        "assert_close(1, 1, rtol=-1)",
        "assert_close(object(), 1)",
        "scope['missing']",
        "scope.tensor_array('a', 'text')",
        "op.run(scope, {'y': 'a'}, {'out': 'b'})",
        "place.numpy(None)",
    ],
)
def test_misuse_is_reported_at_the_users_line(project, body):
    run = project.write(f"@{ONE}\ndef test_a(op, gen, scope, place): {body}").run("--tb=short")
    assert re.findall(r"^(\S+):\d+: in ", run.text, re.M) == ["test_it.py"]


def test_a_kernel_that_raises_shows_its_own_frame_and_the_command(project):
    project.write(
        """
        def kernel(x): raise RuntimeError("no kernel")

        @op_case(kernel, ref=abs, dtypes="int8", places="cpu")
        def test_a(op, gen): op.check(gen(2))
        """
    )
    run = project.run()
    assert "RuntimeError: no kernel" in run.text
    assert "kernel on numpy cpu, int8\npytest " in run.text
    assert "pytest_opverify/" not in run.text
