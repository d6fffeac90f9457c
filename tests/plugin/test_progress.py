"""A slow check shows its step while it runs."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

# The reference stays in each step until the test has seen that step, and makes a file of its name.
SUITE = """
import os, time
from pytest_opverify.core.progress import doing

def slow(x):
    for step in {steps}:
        doing(step)
        while not os.path.exists(step):
            time.sleep(0.01)
    return -x

pytestmark = op_case(np.negative, places="cpu")

@op_case(ref=slow, dtypes="int8")
def test_slow(op, gen): op.check(gen(3))

@op_case(ref=lambda x: doing("hurrying") or -x, dtypes="int16")
def test_quick(op, gen): op.check(gen(3))
"""
PYTEST = ("-m", "pytest", "-p", "pytest_opverify", "-p", "xdist.plugin")
LINE = r"\[\d+ s\] negative on numpy cpu, int8: "
IMPATIENT = """
from pytest_opverify.plugin import session
session._SLOW_SECONDS, session._SECONDS_BETWEEN_LOOKS = 0, 0.01
"""


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_a_log_gets_a_line_during_the_step(project, background, wait_for, workers):
    project.write(SUITE.format(steps=["thinking"]))
    process, log = background(*PYTEST, workers), Path("output0.txt")
    wait_for(lambda: "thinking" in log.read_text())
    Path("thinking").touch()
    assert process.wait() == 0
    (line,) = re.findall(r"^.*\[\d+ s\].*$", log.read_text(), re.MULTILINE)
    assert re.fullmatch(f"{LINE}thinking", line)


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_a_terminal_follows_the_steps_and_is_wiped(project, monkeypatch, wait_for, workers):
    pty = pytest.importorskip("pty")
    steps = ["thinking", "doubting"]
    project.write(SUITE.format(steps=steps))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PY_COLORS", "1")
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    pieces = []

    def screen():
        with contextlib.suppress(OSError):
            while piece := os.read(ours, 4096):
                pieces.append(piece)
        return b"".join(pieces).decode()

    command = [sys.executable, *PYTEST, workers]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs)
    try:
        for step in steps:
            wait_for(lambda step=step: re.search(LINE + step, screen()))
            Path(step).touch()
        wait_for(lambda: "2 passed" in screen())
        assert process.wait() == 0
        text = screen()
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
    # What is drawn between saving and restoring the cursor is wiped before anything else.
    assert " s] " not in re.sub(r"\x1b7\x1b\[\?7l[^\x1b]*\x1b\[\?7h\x1b8\x1b\[J", "", text)
    assert "hurrying" not in text


def test_a_slow_test_of_quick_checks_shows_nothing(project):
    project.write(
        """
        import time

        @op_case(np.negative, ref=lambda x: -x, places="cpu", dtypes="int8")
        def test_a(op, gen):
            for _ in range(8):
                op.check(gen(3))
                time.sleep(0.5)
        """
    )
    run = project.spawn()
    run.assert_green(1)
    assert " s] " not in run.text


@pytest.mark.parametrize(("flags", "lines"), [("", 1), ("-s", 1), ("-q", 0), ("--trace", 0)])
def test_a_log_gets_few_lines_and_only_where_they_are_welcome(project, flags, lines):
    project.conftest(IMPATIENT).write(
        """
        import time
        from pytest_opverify.core.progress import doing

        def restless(x):
            for trial in range(50):
                doing(f"trial {trial}")
                time.sleep(0.01)
            return -x

        @op_case(restless, places="cpu", dtypes="int8")
        def test_a(op, gen): op.check(np.int8([1, 2]), expect=[-1, -2])
        """
    )
    result = project.pytester.run(sys.executable, *PYTEST, *flags.split(), stdin=b"continue\n")
    assert result.ret == 0
    assert sum("s] restless on numpy cpu, int8: " in line for line in result.errlines) == lines
    assert " s] " not in result.stdout.str()
