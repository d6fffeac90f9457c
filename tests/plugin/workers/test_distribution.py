"""The same results in one process, on workers, and on other machines."""

import re
import shutil
from pathlib import Path

import pytest

SUITE = """
pytestmark = op_case(dtypes=["float32", "bfloat16", "int8"])

@op_case(np.negative, ref=lambda x: -x)
@pytest.mark.parametrize("n", [1, 2, 3])
def test_right(op, gen, n): op.check(gen(n))

@op_case(np.exp, ref=np.exp, dtypes="float32")
def test_explored(op, gen): op.explore(gen(4), only="sizes")

@op_case("skewed", backends="acme", ref=lambda x: x)
def test_wrong(op, gen): op.check(gen((3, 4)))

@op_case(np.square, ref=np.square)
def test_known(op, gen): op.check(gen(3))
"""
KNOWN = """
[[xfail]]
place = "npu"
reason = "off by one"

[[skip]]
operator = "square"
dtype = "int8"
reason = "crashes"

[[xfail]]
operator = "negative"
reason = "long fixed"
"""
FLAGS = ("-p", "xdist.plugin", "--op-report=r.json", "--op-expect=known.toml", "--op-coverage")
SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver

socketserver.execmodel = get_execmodel("thread")
listener = socketserver.bind_and_listen("127.0.0.1:0", socketserver.execmodel)
print("port", listener.getsockname()[1], flush=True)
socketserver.startserver(listener, loop=True)
"""


@pytest.fixture
def server(project, background, wait_for, tmp_path_factory):
    """Starts execnet's socket server on loopback. That machine has the Python files alone."""
    ports = []

    def start():
        background("-c", SERVER)
        output = Path(f"output{len(ports)}.txt")
        ports.append(wait_for(lambda: re.search(r"port (\d+)\n", output.read_text()))[1])
        checkout = tmp_path_factory.mktemp("remote")
        for path in project.path.glob("*.py"):
            shutil.copy(path, checkout)
        return f"socket=127.0.0.1:{ports[-1]}//chdir={checkout}"

    return start


def test_the_summary_the_report_and_the_saved_failures_are_the_same(project, server):
    project.conftest(acme=True).write(SUITE)
    Path("known.toml").write_text(KNOWN)

    def results(*args):
        run = project.spawn(*FLAGS, "--op-save-failures=saved", *args)
        report = project.report()
        for name in ("started", "seconds", "command"):
            del report["runs"][0][name]
        for case in report["cases"]:
            case.pop("seconds", None)
        saved = sorted(path.name for path in Path("saved").iterdir())
        shutil.rmtree("saved")
        return (
            run.code,
            run.text.partition("= kernel coverage")[2].partition("= short")[0],
            report,
            saved,
        )

    alone = results("-n0")
    assert {"verified", "failed", "xfailed", "skipped", "absent"} <= alone[2]["totals"].keys()
    assert alone[2]["runs"][0]["stale"] and alone[3] and "cases: " in alone[1]
    assert results("-n2") == alone
    assert results("--dist=load", f"--tx={server()}", f"--tx={server()}") == alone


def test_behind_a_proxy_a_remote_worker_is_replaced(project, server):
    if "--px" not in project.spawn("-p", "xdist.plugin", "--help").text:
        pytest.skip("this pytest-xdist has no proxies")
    project.write(
        """
        import os, time

        @op_case(np.abs, ref=np.abs, places="cpu", dtypes="int8")
        @pytest.mark.parametrize("n", range(4))
        def test_it(op, gen, n):
            [os.abort, int, lambda: time.sleep(600), int][n]()
            op.check(gen(3))
        """
    )
    remote = ("--dist=load", f"--px=id=box//{server()}", "--tx=popen//via=box")
    project.spawn("-p", "xdist.plugin", "--op-report=r.json", "--op-timeout=4", *remote)
    assert project.outcomes() == ["crashed", "verified", "timed out", "verified"]
