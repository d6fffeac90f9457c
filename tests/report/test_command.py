"""`python -m pytest_opverify report`."""

import json
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

STORED = Path(__file__).parent / "stored"
REGISTRY = """
import os
Acme.operator_dtypes = lambda self, op, place: ["float32", "int8"]
Acme.device_name = lambda self, place: os.environ.get("CARD", "A1")
device = Acme.device
Acme.device = lambda self, kind, index: device(self, kind, 9 if "NO_CARD" in os.environ else index)
"""
SUITE = """
import os

@op_case("twice", ref=lambda x: 2 * x, backends="acme", places="npu")
@pytest.mark.parametrize("name", os.environ.get("NAMES", "a b").split())
def test_it(op, gen, name):
    if name in os.environ.get("SKIPPED", ""):
        pytest.skip()
    op.check(gen(3), expect=np.full(3, 99) if name in os.environ.get("WRONG", "") else None)
"""


@pytest.fixture
def night(project):
    project.conftest(REGISTRY, acme=True).write(SUITE)

    def night(name, *flags, **environment):
        with pytest.MonkeyPatch.context() as patch:
            for key, value in environment.items():
                patch.setenv(key, value)
            project.run(f"--op-report={name}", *flags)

    return night


@pytest.fixture
def report(command):
    return lambda *args: command("report", *args)


def test_shards_add_up_to_the_whole_run(project, night, report):
    night("whole.json", WRONG="b")
    night("1.json", "--op-dtype=int8", WRONG="b")
    night("2.json", "--op-dtype=float32", WRONG="b")
    assert report("1.json", "2.json", "1.json", "-o", "r.json") == report("whole.json")
    merged, whole = project.report(), project.report("whole.json")
    assert [case["run"] for case in merged["cases"]] == [1, 1, 0, 0] and len(merged["runs"]) == 2
    assert all(merged[key] == whole[key] for key in ("totals", "coverage", "devices"))


def test_a_machine_without_the_device_takes_nothing_away(project, night, report):
    night("with.json")
    night("without.json", NO_CARD="1")
    assert set(project.outcomes("without.json")) == {"absent"}
    assert report("without.json", "with.json") == report("with.json")


def test_a_pass_elsewhere_hides_no_failure(night, report):
    night("1.json", WRONG="a")
    night("2.json")
    night("3.json", CARD="A2")
    assert report("1.json", "2.json")[1][-1] == "cases: 2 verified, 2 flaky"
    assert report("1.json", "3.json")[1][-3:] == [
        "on A1: 2 verified, 2 failed",
        "on A2: 4 verified",
        "cases: 6 verified, 2 failed",
    ]


def test_what_changed(night, report):
    night("old.json", "--op-dtype=int8", NAMES="a b c d e f", WRONG="b f")
    night("new.json", "--op-dtype=int8", "--op-seed=1", NAMES="a b c e g", WRONG="a", SKIPPED="c")
    case = "test_it.py::test_it[acme-npu-int8-{}]: {} on A1".format
    assert report("new.json", "--since", "old.json") == (
        1,
        [
            "seed: 0 -> 1",
            "broke: 1 case",
            case("a", "verified -> failed"),
            "no longer verified: 2 cases",
            case("c", "verified -> skipped"),
            case("d", "verified -> none"),
            "fixed: 1 case",
            case("b", "failed -> verified"),
            "new: 1 case",
            case("g", "none -> verified"),
            "gone: 1 case",
            case("f", "failed -> none"),
        ],
    )
    assert report("new.json", "--since", "new.json") == (0, ["no case changed"])


def test_each_card_is_compared_with_itself(night, report):
    night("a.json", "--op-dtype=int8", WRONG="a")
    night("b_old.json", "--op-dtype=int8", CARD="B2")
    night("b_new.json", "--op-dtype=int8", CARD="B2", WRONG="a")
    since = ("--since=a.json", "--since=b_old.json")
    coverage = "kernel coverage of acme npu (B2): 1/4 (25%) -> 0/4 (0%)"
    broke = "test_it.py::test_it[acme-npu-int8-a]: verified -> failed on B2"
    assert report("a.json", "b_new.json", *since) == (1, [coverage, "broke: 1 case", broke])
    assert report("b_old.json", "a.json", *since) == (0, ["no case changed"])


@pytest.mark.parametrize("card", ["gives no report", "is absent", "had only failures"])
def test_a_card_without_results_is_a_regression(night, report, card):
    night("a.json")
    night("b.json", CARD="B2", WRONG="a b" * (card == "had only failures"))
    night("absent.json", NO_CARD="1")
    tonight = ["a.json", *["absent.json"] * (card == "is absent")]
    code, lines = report(*tonight, "--since=a.json", "--since=b.json")
    assert code == 1 and lines[-1].startswith("error: there are no results from B2")


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("import no_such_sdk", "had an error outside its cases"),
        ("def test_last(): pytest.exit('stop')", "is not complete"),
    ],
)
def test_so_is_a_run_that_is_not_whole(project, night, report, source, phrase):
    night("old.json")
    project.write(source, "test_new")
    night("new.json", "--continue-on-collection-errors")
    code, lines = report("new.json", "--since=old.json")
    assert code == 1 and "no case changed" in lines and phrase in lines[-1]


def test_coverage_holds_for_the_shards_together(night, report):
    night("1.json", "--op-dtype=int8")
    night("2.json", "--op-dtype=float32")
    code, lines = report("1.json", "--fail-under=50", "--coverage")
    assert code == 1 and "twice float32" in lines
    assert lines[-1] == "error: kernel coverage of acme npu is 25%, under 50%."
    assert report("1.json", "2.json", "--fail-under=50")[0] == 0


def test_a_stored_report_of_version_1_opens_whole(project):
    command = (sys.executable, "-m", "pytest_opverify", "report", STORED / "report-1.json")
    assert project.pytester.run(*command, "-o", "r.json", "-o", "r.html").ret == 0
    stored = json.loads((STORED / "report-1.json").read_text())
    stored["runs"][0]["shard"], stored["coverage"][0]["device"] = [], "Acme A1"
    assert project.report() == stored | {"version": 2}
    assert Path("r.html").read_text().startswith("<!DOCTYPE html>")


def test_so_does_one_of_version_2(project, report):
    assert report(STORED / "report-2.json", "-o", "r.json")[0] == 0
    assert project.report() == json.loads((STORED / "report-2.json").read_text())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_an_editor_saved_reads_the_same(tmp_path, report, encoding):
    text = (STORED / "report-1.json").read_text().replace("\n", "\r\n")
    (tmp_path / "r.json").write_bytes(text.encode(encoding))
    assert report(tmp_path / "r.json") == report(STORED / "report-1.json")


@pytest.mark.parametrize(
    ("spoil", "phrase"),
    [
        (lambda text: text[: len(text) // 2], "cut off or damaged"),
        (lambda text: "", "cut off or damaged"),
        (lambda text: '{"tests": []}', "no pytest-opverify report"),
        (lambda text: "[" * 100_000, "no pytest-opverify report"),
        (lambda text: "<!DOCTYPE html>", "it is a page"),
        (lambda text: text.replace('"version": 1', '"version": 3'), "Upgrade pytest-opverify"),
        (lambda text: text.replace('"outcome": "failed"', '"outcome": "fine"'), "].outcome should"),
        (lambda text: text.replace('"device": 0', '"device": 99'), "names no device"),
    ],
)
def test_a_bad_report_is_refused_and_nothing_is_written(tmp_path, report, spoil, phrase):
    (tmp_path / "bad.json").write_text(spoil((STORED / "report-1.json").read_text()))
    code, (line,) = report(tmp_path / "bad.json", "-o", tmp_path / "out.json")
    assert code == 2 and line.startswith(f"error: {tmp_path / 'bad.json'}: ") and phrase in line
    assert not (tmp_path / "out.json").exists()


def test_a_missing_or_huge_file_is_refused(tmp_path, report):
    assert "cannot read it" in report(tmp_path / "r.json")[1][0]
    with (tmp_path / "r.json").open("wb") as file:
        file.truncate(513 * 2**20)
    assert "larger than 512 MB" in report(tmp_path / "r.json")[1][0]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), st.sampled_from([None, True, -1, 1e400, 10**400, "", "\x1b", [], [[]], [""], {}]))
def test_whatever_value_is_spoilt_there_is_an_answer_and_no_traceback(tmp_path, report, data, bad):
    stored = STORED / f"report-{data.draw(st.integers(1, 2))}.json"
    document = holder = json.loads(stored.read_text())
    while True:
        key = data.draw(
            st.sampled_from(list(holder if type(holder) is dict else range(len(holder))))
        )
        if not (type(holder[key]) in (dict, list) and holder[key] and data.draw(st.integers(0, 5))):
            break
        holder = holder[key]
    holder[key] = bad
    (tmp_path / "r.json").write_text(json.dumps(document))
    outputs = [f"-o{tmp_path}/out.{kind}" for kind in ("html", "md", "csv", "xml")]
    for flags in (["--coverage"], ["--since", stored, *outputs]):
        code, lines = report(tmp_path / "r.json", *flags)
        assert code in (0, 1, 2) and lines and "\x1b" not in "".join(lines)
