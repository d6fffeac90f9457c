"""A kernel that calls C's `exit`, without xdist."""

import platform

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

SUITE = """
import ctypes, os, threading

libc = ctypes.CDLL(None)

def kernel(x):
    {}
    return np.exp(x)

@op_case(kernel, ref=np.exp, dtypes="float32", places="cpu")
def test_it(op, gen): op.check(gen(20))
"""


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("libc.exit(0)", 1),
        ("libc.exit(256)", 1),
        ("libc.exit(7)", 7),
        ("ctypes.PyDLL(None).exit(0)", 1),
        (
            "thread = threading.Thread(target=libc.exit, args=(0,)); thread.start(); thread.join()",
            1,
        ),
    ],
)
def test_the_run_fails_and_names_the_case(project, call, code):
    run = project.write(SUITE.format(f"libc.puts(b'last words'); {call}")).spawn()
    assert run.code == code and "last words" in run.text
    assert "during test_it.py::test_it[numpy-cpu-float32], so the run ends here" in run.text


def test_also_with_a_framework_loaded_and_the_report_is_not_green(project, torch, wait_for):
    project.write(SUITE.format("import torch; torch.ones(3).sum(); libc.exit(0)"))
    assert project.spawn("--op-report=r.json").code == 1
    wait_for(lambda: project.report()["runs"][0]["state"] == "killed")
    assert project.outcomes() == ["unfinished"]


def test_a_forked_child_may_exit(project):
    fork = "assert os.waitpid(os.fork() or libc.exit(0), 0)[1] == 0"
    project.write(SUITE.format(fork)).spawn().assert_green(1)
