"""The page of defects, the shipped expectations and the frameworks agree."""

import importlib
import json
import sys
from pathlib import Path

import pytest

from benchmarks import defects
from pytest_opverify import catalog as package
from pytest_opverify.__main__ import main
from pytest_opverify.catalog.operators import BASIC, FAMILIES, OPERATORS
from pytest_opverify.known_failures.file import parse, read_source

FILES = {
    path.name.partition("-")[0]: path
    for path in sorted((Path(package.__file__).parent / "expectations").glob("*.toml"))
}
PAGE = defects.read_page()


@pytest.fixture(params=FILES)
def backend(request):
    """A backend in the version whose defects are recorded."""
    name = request.param
    module = importlib.import_module(name) if name == "numpy" else request.getfixturevalue(name)
    if not module.__version__.startswith(FILES[name].stem.partition("-")[2] + "."):
        pytest.skip(f"no defects are recorded for {name} {module.__version__}")
    return name


@pytest.mark.parametrize("name", FILES)
def test_each_entry_names_a_defect_of_the_page_and_excuses_the_cpu_alone(name):
    entries = parse(read_source(FILES[name], name))
    listed = {defect.name for defect in PAGE if defect.backend == name}
    assert {entry.reason.partition(":")[0] for entry in entries} == listed
    for entry in entries:
        assert (entry.written["backend"], entry.written["place"]) == ((name,), ("cpu",))
        assert set(entry.written["operator"]) <= set(OPERATORS)


def test_the_manual_states_their_number(root):
    for page in ("README.md", "docs/defects.md"):
        assert f"{len(PAGE)} defects" in (root / page).read_text("utf-8")


@pytest.fixture(scope="session")
def observe(request, tmp_path_factory):
    """What a defect's reproducer gives. Those of a backend run once, for all of xdist's workers."""
    fcntl = pytest.importorskip("fcntl", reason="the reproducers need POSIX signals")
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if hasattr(request.config, "workerinput") else own

    def observe(defect):
        with (shared / f"defects-{defect.backend}.json").open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            if not (text := file.read()):
                found = defects.observations(defect.backend)
                text = json.dumps({each.name: observed for each, observed in found.items()})
                file.write(text)
        return json.loads(text)[defect.name]

    return observe


@pytest.mark.parametrize(
    ("backend", "defect"),
    [pytest.param(d.backend, d, id=f"{d.backend}-{d.name}") for d in PAGE],
    indirect=["backend"],
)
def test_the_reproducer_shows_its_defect_without_the_plugin(backend, defect, observe):
    observed = observe(defect)
    if defect.is_absent_with(observed):
        pytest.skip(f"{backend}'s {defect.name} does not show: {defects.ABSENT}")
    assert defect.is_shown_by(observed), f"{defect.call} gives {observed}, not {defect.gives}"


def test_the_names_of_a_backends_defects_differ():
    assert len({(defect.backend, defect.name) for defect in PAGE}) == len(PAGE)


def test_the_right_value_shows_nothing_and_excuses_only_a_marked_defect():
    for defect in PAGE:
        right = defects.value_of(defect.right)
        assert not defect.is_shown_by(right), defect
        assert defect.is_absent_with(right) == defect.depends_on_machine, defect


@pytest.mark.parametrize(
    ("gives", "observed", "verdict"),
    [
        ("NaN", float("nan"), "shown"),
        ("NaN", 9.1, "absent"),
        ("NaN", 7, "broken"),
        ("NaN", float("inf"), "broken"),
        ("NaN", "raises NameError", "broken"),
        ("NaN", "crashes", "broken"),
        ("9.2", 9.15, "shown"),
        ("9.2", 9.05, "absent"),
        ("garbage", 9, "absent"),
        ("garbage", 9.1, "shown"),
        ("garbage", "crashes", "shown"),
        ("garbage", "raises NameError", "broken"),
        ("crashes", 9, "absent"),
        ("crashes", 7, "shown"),
        ("crashes", "raises NameError", "broken"),
    ],
)
def test_the_mark_does_not_excuse_a_broken_reproducer(gives, observed, verdict):
    marked = defects.Defect("numpy", "name", True, setup="", call="", gives=gives, right="9")
    assert marked.is_shown_by(observed) == (verdict == "shown")
    assert marked.is_absent_with(observed) == (verdict == "absent")


# A defect that each backend has on any processor, and the case that finds it.
FOUND = {
    "numpy": "i0::test_explore",
    "paddle": "prod::test_check_grad",
    "torch": "kron::test_explore",
    "jax": "digamma::test_explore",
    "onnxruntime": "elu::test_explore",
}


def test_a_defect_fails_unless_it_is_expected(backend, project, capsys):
    assert main(["catalog", "--expectations", backend]) == 0
    path = capsys.readouterr().out.strip()
    # Named by its id, since to collect the whole catalog takes longer than to run one case.
    test = ("--pyargs", f"pytest_opverify.catalog.test_operators::{FOUND[backend]}")
    flags = (f"--op-backend={backend}", "--op-place=cpu", "--op-dtype=float32")
    assert list(project.run(*test, *flags).outcomes.values()) == ["failed"]
    run = project.run(*test, *flags, f"--op-expect={path}")
    assert (run.code, list(run.outcomes.values())) == (0, ["xfail"])


def test_every_operator_is_right_on_its_examples_and_some_everywhere(backend, project):
    """Every spelling runs. The first and the last of each basic family get all their cases."""
    ends = {family[end].name for family in FAMILIES.values() for end in (0, -1)} & set(BASIC)
    project.conftest(
        f"""
        def pytest_collection_modifyitems(items):
            examples = ("test_check", "test_check_random")
            items[:] = [i for i in items if i.originalname in examples or i.cls.__name__ in {ends}]
        """
    )
    dtypes = "float32,int32,bool" + ",complex64" * (backend != "onnxruntime")
    flags = (f"--op-backend={backend}", "--op-place=cpu", f"--op-dtype={dtypes}")
    expect = f"--op-expect={FILES[backend]}"
    run = project.spawn("--pyargs", "pytest_opverify.catalog", *flags, expect, "--op-report=r.json")
    assert run.code == 0, run.text
    cases = project.report()["cases"]
    assert {case["outcome"] for case in cases} <= {"verified", "xfailed", "skipped", "empty"}
    verified = {case["operator"] for case in cases if case["outcome"] == "verified"}
    lacking = {"paddle": 9, "torch": 59, "jax": 223, "numpy": 272, "onnxruntime": 300}[backend]
    assert len(OPERATORS) - len(verified) <= lacking, set(OPERATORS) - verified


@pytest.mark.parametrize(
    ("name", "version", "phrase"),
    [
        ("nunpy", None, "unknown backend 'nunpy'. Did you mean 'numpy'?"),
        ("numpy", "9.1.0", "no defects are recorded for numpy 9.1.0. Start from a copy"),
        ("torch", None, "torch cannot be imported"),
    ],
)
def test_no_file_is_named_for_another_version(monkeypatch, capsys, name, version, phrase):
    monkeypatch.setattr("numpy.__version__", version)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["catalog", "--expectations", name]) == 2
    out, error = capsys.readouterr()
    assert not out and phrase in error
