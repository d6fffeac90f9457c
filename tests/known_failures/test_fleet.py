"""Entries for one card, one version and one kind of error."""

import re
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_opverify.known_failures.file import KnownFile, parse
from pytest_opverify.known_failures.matching import Expectations
from pytest_opverify.report.record import Result

CARD = """
import os
Acme.device_name = lambda self, place: os.environ["CARD"]
Acme.load = lambda self: os.environ["VERSION"]
"""
SUITE = """
import os
from conftest import Box

def kernel(x):
    bug, data = os.environ["BUG"], x.data
    if bug == "raises" or (bug == "empty raises" and not data.size):
        raise RuntimeError("error 719 of the driver")
    if bug == "shape" or (bug == "empty shape" and not data.size):
        return Box(np.append(data, np.int8(0)), x.kind)
    return Box(data + (bug == "values"), x.kind)

@op_case(kernel, ref=lambda x: x, backends="acme", places="npu", dtypes="int8")
def test_it(op, gen): op.explore(gen(20), only="empty")
"""


@pytest.fixture
def on(project, monkeypatch):
    project.conftest(CARD, acme=True).write(SUITE)

    def on(card, bug, *flags, version="3.3.1"):
        for name, value in {"CARD": card, "BUG": bug, "VERSION": version}.items():
            monkeypatch.setenv(name, value)
        return project.run("--op-expect=k.toml", *flags)

    return on


def entry(keys):
    Path("k.toml").write_text(f'[[xfail]]\n{keys}\nreason = "r"\n')


def test_a_written_entry_is_for_its_card_alone(on):
    on("A*100", "values", "--op-expect-write")
    text = Path("k.toml").read_text()
    assert (on("A*100", "values").code, on("A8100", "values").code) == (0, 1)
    run = on("B", "", "--op-expect-prune")
    assert Path("k.toml").read_text() == text and "known failure" not in run.text
    on("B", "values", "--op-expect-write")
    on("A*100", "", "--op-expect-prune")
    assert re.findall("device.*", Path("k.toml").read_text()) == ['device = "B"']


def test_a_number_in_a_cards_name_is_not_its_index(on):
    on("Acme rev:1", "values", "--op-expect-write")
    assert on("Acme rev:2", "values").code == 1


@pytest.mark.parametrize(
    ("seen", "kind", "others"),
    [
        ("values", "values", ["shape", "raises"]),
        ("raises", "raised RuntimeError", ["values"]),
        ("empty raises", "raised RuntimeError", ["empty shape", "raises"]),
        ("empty shape", "shape", ["empty raises"]),
    ],
)
def test_and_for_its_kind_of_error(on, seen, kind, others):
    on("A", seen, "--op-expect-write")
    assert f'error = "{kind}"' in Path("k.toml").read_text()
    assert [on("A", bug).code for bug in (seen, *others)] == [0, *[1] * len(others)]


@pytest.mark.parametrize(
    ("keys", "code"),
    [
        ('error = "RuntimeError"', 0),
        ('error = "error * of the DRIVER"', 0),
        ('error = ["values", "raised *Error"]', 0),
        ('error = "error 700"', 1),
        ('error = "values"', 1),
        ('device = "acme a*"', 0),
        ('device = "Acme"', 1),
        ('versions = ">=3.3,<3.4"', 0),
        ('versions = ["<3", "==3.3.*"]', 0),
        ('versions = "<3.3"', 1),
    ],
)
def test_what_each_key_matches(on, keys, code):
    entry(keys)
    assert on("Acme A1", "raises", version="3.3.1rc2+cpu").code == code


@pytest.mark.parametrize(
    ("keys", "left"),
    [
        ('device = ["A1", "B2"]', 'device = ["B2"]'),
        ('device = "A*"', 'device = "A*"'),
        ('versions = "<4"', 'versions = "<4"'),
        ('versions = ">4"', 'versions = ">4"'),
        ('versions = "==3.3.1"', None),
    ],
)
def test_pruning_keeps_what_another_machine_may_need(on, keys, left):
    entry(keys)
    on("A1", "", "--op-expect-prune")
    assert re.findall("(?:device|versions).*", Path("k.toml").read_text()) == [left] * bool(left)


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ('versions = "3.3"', "PEP 440"),
        ('versions = ","', "PEP 440"),
        ("versions = 3.3", "text in quotes"),
        ('flaky = "yes"', "true or false"),
    ],
)
def test_a_bad_value_is_refused_with_its_file_and_line(on, keys, phrase):
    entry(f'id = "a"\n{keys}')
    on("A", "").assert_refused("k.toml:3: ", phrase)


def known(ids):
    text = "".join(f'[[skip]]\nid = {test!r}\nreason = "r"\n' for test in ids)
    return Expectations(parse(KnownFile("k.toml", text)))


def case(test):
    return Result("exp", "numpy", "cpu", "", "float32", "eager", "not run", "", False, id=test)


@pytest.mark.parametrize("form", ["a.py::test[cpu-{}]", "test[*-{}]", "*::test_{}[*", "one list"])
def test_matching_is_linear(form):
    """Counted in calls, which unlike seconds are the same on every machine."""

    def calls(count):
        ids = [f"a.py::test{f'_{n}' * ('_' in form)}[cpu-{n}]" for n in range(1000, 1000 + count)]
        entries = known(
            [ids] if form == "one list" else [form.format(n + 1000) for n in range(count)]
        )
        made = [0]
        sys.setprofile(lambda *_: made.__setitem__(0, made[0] + 1))
        try:
            assert all(len(entries.matching(case(test))) == 1 for test in ids)
        finally:
            sys.setprofile(None)
        return made[0]

    assert calls(800) < 4.1 * calls(200)


PARTS = st.sampled_from(["a", "ab", "::", "/", "[", "]"])


@given(
    st.lists(st.lists(PARTS | st.just("*"), min_size=1, max_size=4).map("".join), max_size=9),
    st.lists(PARTS, max_size=6),
)
def test_the_index_finds_what_trying_every_pattern_would(patterns, parts):
    test, entries = f"pyproject.toml::{''.join(parts)}", known(patterns)
    bodies = [".*".join(map(re.escape, pattern.split("*"))) for pattern in patterns]
    due = [bool(re.search(rf"(^|::){body}(\Z|\[|::|/|(?<=/))", test)) for body in bodies]
    entries.spellings = lambda test: [test]
    found = entries.matching(case(test))
    assert [one in found for one in entries.entries] == due
