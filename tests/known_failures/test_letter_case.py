"""Known failures, where two tests' ids differ only in letter case."""

from pathlib import Path

import pytest

SUITE = """
import os

@op_case(np.negative, places="cpu", dtypes="int8")
@pytest.mark.parametrize("layout", ["T", "t"])
def test_a(op, layout):
    op.check(np.int8([1]), expect=np.int8([1 if layout in os.environ["WRONG"] else -1]))
"""
UPPER, LOWER = "test_a[numpy-cpu-int8-T]", "test_a[numpy-cpu-int8-t]"
EXPECT, PRUNE = "--op-expect=known.toml", "--op-expect-prune"
FILE = Path("known.toml")


@pytest.fixture
def written(project, monkeypatch):
    monkeypatch.setenv("WRONG", "T")
    project.write(SUITE).run(EXPECT, "--op-expect-write")
    assert UPPER in FILE.read_text()
    return project


def test_a_written_entry_does_not_hide_the_other(written, monkeypatch):
    monkeypatch.setenv("WRONG", "Tt")
    assert written.run(EXPECT).outcomes == {UPPER: "xfail", LOWER: "failed"}
    assert written.run(EXPECT, "--lf").outcomes == {LOWER: "failed"}
    assert written.run(EXPECT, f"test_it.py::{LOWER}").outcomes == {LOWER: "failed"}


def test_it_is_pruned_for_its_own_test_alone(written, monkeypatch):
    assert "known failure" not in "".join(written.run(EXPECT).summary)
    written.run(EXPECT, PRUNE, f"test_it.py::{LOWER}")
    assert UPPER in FILE.read_text()
    monkeypatch.setenv("WRONG", "t")
    written.run(EXPECT, PRUNE)
    assert UPPER not in FILE.read_text()


def test_an_id_that_no_test_has_in_that_spelling_matches_both(written, monkeypatch):
    monkeypatch.setenv("WRONG", "Tt")
    FILE.write_text(FILE.read_text().replace("numpy-cpu", "NumPy-CPU"))
    assert written.run(EXPECT).having("xfail") == [UPPER, LOWER]
