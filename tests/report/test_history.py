"""What several runs show: ids that stay, accuracy, flaky kernels, and many shards."""

import json
import sys
import tracemalloc
from pathlib import Path

import pytest

STORED = Path(__file__).parent / "stored"
CATALOG = "pytest_opverify/catalog/test_operators.py"
ABS = "::abs::test_check[numpy-cpu-float32]"
OLD_FILES = ["", "test_operators.py", f".venv/lib/python3.11/site-packages/{CATALOG}"]


@pytest.fixture
def wrong_abs(project):
    pytest.importorskip("scipy")
    project.ini("").conftest("def pytest_opverify_spellings(backend): return {'abs': lambda x: x}")
    flags = ("--op-backend=numpy", "--op-place=cpu", "--op-dtype=float32", "--op-report=r.json")
    return lambda *args: project.run(*flags, "--op-name=abs", "-k", "not explore", *args)


def test_a_catalog_case_has_one_id(project, wrong_abs, root):
    for args in (
        ("--pyargs", "pytest_opverify.catalog"),
        ("--pyargs", f"pytest_opverify.catalog.test_operators{ABS}"),
        (str(root / CATALOG), "-c", "tox.ini"),
        ("--pyargs", "pytest_opverify.catalog", "--rootdir=/"),
    ):
        wrong_abs(*args)
        assert [case["id"] for case in project.report()["cases"]] == [CATALOG + ABS]


@pytest.mark.parametrize("file", OLD_FILES)
def test_its_old_ids_still_compare_merge_and_match(project, wrong_abs, command, file):
    Path("k.toml").write_text(f'[[xfail]]\nid = "{file}{ABS}"\nreason = "r"')
    run = wrong_abs("--pyargs", "pytest_opverify.catalog", "--op-expect=k.toml")
    assert run.code == 0 and project.outcomes() == ["xfailed"]
    old = project.report() | {"version": 1}
    old["cases"][0]["id"] = file + ABS
    Path("old.json").write_text(json.dumps(old))
    assert command("report", "r.json", "--since=old.json") == (0, ["no case changed"])
    assert command("report", "r.json", "old.json")[1][-1] == "cases: 0 verified, 1 xfailed"


def test_so_has_a_case_of_a_vendors_package(project, command, monkeypatch):
    test = (
        '@op_case(abs, ref=abs, places="cpu", dtypes="int8")\ndef test_a(op, gen): op.check(gen(3))'
    )
    project.ini("").write(test, "env/site-packages/vendor/test_a").write(
        "", "env/site-packages/vendor/__init__"
    )
    monkeypatch.syspath_prepend(project.path / "env/site-packages")
    for name in ("vendor", "vendor.test_a"):
        project.run("--pyargs", name, "--op-report=r.json")
        assert project.report()["cases"][0]["id"] == "vendor/test_a.py::test_a[numpy-cpu-int8]"


def test_a_run_from_another_folder_compares_but_a_namesake_is_another_test(project, command):
    test = (
        '@op_case(abs, ref={}, places="cpu", dtypes="int8")\ndef test_a(op, gen): op.check(gen(9))'
    )
    project.write(test.format("abs"), "tests/test_a").run("--op-report=1.json")
    project.run("--rootdir=tests", "--op-report=2.json")
    assert project.report("1.json")["cases"][0]["id"] != project.report("2.json")["cases"][0]["id"]
    assert command("report", "2.json", "--since=1.json") == (0, ["no case changed"])

    project.write(test.format("np.negative"), "tests/test_a").write(test.format("abs"), "test_a")
    Path("k.toml").write_text('[[xfail]]\nid = "test_a.py::test_a"\nreason = "r"')
    assert (
        project.run("--import-mode=importlib", "--op-expect=k.toml", "--op-report=3.json").code == 1
    )
    code, lines = command("report", "3.json", "--since=2.json")
    assert (code, lines[-2]) == (1, "new and failing: 1 case")


def test_a_group_of_xdist_is_no_part_of_the_id(project):
    project.write(
        """
        @pytest.mark.xdist_group("card")
        @op_case(abs, ref=np.negative, places="cpu", dtypes="int8")
        def test_a(op, gen): op.check(gen(30))
        """
    )
    flags = ("-p", "xdist.plugin", "--op-expect=k.toml", "--op-report=r.json")
    project.spawn(*flags, "-n1", "--dist=loadgroup", "--op-expect-write")
    (case,) = project.report()["cases"]
    assert case["id"] == "test_it.py::test_a[numpy-cpu-int8]" and "@" not in case["rerun"]
    assert project.spawn(*flags).code == project.spawn(*flags, "-n1", "--dist=loadgroup").code == 0


ACCURACY = """
import os

def off(x):
    return (x.astype("f4").view("i4") - int(os.environ["ULP"])).view("f4")

@op_case(lambda x: off(np.exp(x.astype("f8"))), ref=np.exp, dtypes="float32", places="cpu")
@pytest.mark.parametrize("size", [100, 300_000])
def test_exp(op, gen, size): op.check(gen(size))

@op_case(lambda x: x @ x.T, ref=lambda x: x @ x.T, dtypes="float32", places="cpu")
def test_product(op, gen): op.check(gen((30, 40)))

@op_case(np.sum, ref=np.sum, dtypes="float32", places="cpu")
def test_sum(op, gen): op.check(gen(999))

@op_case(dtypes="float32", places="cpu")
def test_by_hand(place, gen):
    x = gen(20)
    assert_close(place.numpy(place.tensor(off(x))), x)
"""


def test_a_kernel_that_became_less_accurate_is_named_and_another_seed_is_not(
    project, command, monkeypatch
):
    project.write(ACCURACY)
    for name, ulp, seed in (
        ("old", 0, 0),
        *((seed, 0, seed) for seed in range(1, 6)),
        ("new", 5, 1),
    ):
        monkeypatch.setenv("ULP", str(ulp))
        project.run(f"--op-report={name}.json", f"--op-seed={seed}").assert_green(5)
    cases = project.report("new.json")["cases"]
    assert [int(case["ulp"]) for case in cases[:3]] == [5] * 3 and all(
        c["seconds"] > 0 for c in cases
    )
    for seed in range(1, 6):
        assert command("report", f"{seed}.json", "--since=old.json")[1][-1] == "no case changed"
    code, lines = command("report", "new.json", "--since=old.json")
    assert (code, lines[1]) == (0, "less accurate: 3 cases") and "product" not in "".join(lines)


def test_a_merge_counts_the_failures_of_a_case_and_no_run_twice(project, command):
    project.write(
        """
        @op_case(lambda x, seed: x + seed % 2, ref=lambda x, seed: x, places="cpu", dtypes="int8")
        def test_it(op, gen, pytestconfig): op.check(gen(9), pytestconfig.option.op_seed)
        """
    )
    for seed in range(8):
        project.run(f"--op-seed={seed}", f"--op-report={seed}.json")
    command("report", *(f"{seed}.json" for seed in range(5)), "-o", "first.json")
    _, lines = command("report", "0.json", "first.json", *(f"{seed}.json" for seed in range(3, 8)))
    assert "flaky: test_it.py::test_it[numpy-cpu-int8] failed 4 of 8 times on " in lines[-2]


def test_merging_300_shards_is_linear(tmp_path, command):
    """In calls of functions and in bytes, which unlike seconds are the same on every machine."""
    stored = json.loads((STORED / "report-1.json").read_text())
    for shard in range(300):
        cases = [case | {"id": f"{case['id']}{shard}"} for case in stored["cases"]] + stored[
            "cases"
        ]
        run = stored["runs"][0] | {"host": f"host{shard}", "shard": [shard + 1, 300]}
        (tmp_path / f"{shard}.json").write_text(
            json.dumps(stored | {"runs": [run], "cases": cases})
        )

    def cost(count):
        calls = [0]
        files = [tmp_path / f"{shard}.json" for shard in range(count)]
        outputs = [f"-o{tmp_path}/{count}.out.{kind}" for kind in ("json", "html", "md", "xml")]
        tracemalloc.start()
        sys.setprofile(lambda *_: calls.__setitem__(0, calls[0] + 1))
        try:
            command("report", *files, *outputs)
            return calls[0], tracemalloc.get_traced_memory()[1]
        finally:
            sys.setprofile(None)
            tracemalloc.stop()

    cost(2)
    (few_calls, few_bytes), (calls, size) = cost(75), cost(300)
    assert calls < 4.2 * few_calls and size < 4.2 * few_bytes
    assert len(json.loads((tmp_path / "300.out.json").read_text())["cases"]) == 301 * 9
