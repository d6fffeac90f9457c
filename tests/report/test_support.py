"""The support table as Markdown and CSV, and merged JUnit XML."""

import csv
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

STORED = Path(__file__).parent / "stored"
SUITE = """
def marked(name, kernel, ref=np.abs):
    kernel.__name__ = name
    return op_case(kernel, ref=ref, places="cpu", dtypes="float32")

def slope(g, x): return g * np.sign(x)

@marked("right", lambda x: abs(x))
def test_right(op, gen):
    op.check_grad(gen(20), backward=slope)
    op.explore(gen(20))

@marked("no_nan", lambda x: np.where(x != x, 0, abs(x)))
def test_no_nan(op, gen): op.explore(gen(20))

@marked("bad_gradient", lambda x: abs(x))
def test_bad_gradient(op, gen): op.check_grad(gen(20), backward=lambda g, x: g)

@marked("late", lambda x: abs(x) + (x.size > 30))
def test_late(op, gen):
    for size in (20, 40):
        op.check_grad(gen(size), backward=slope)

@marked("wrong", lambda x: x + 1)
def test_wrong(op, gen): op.check(gen(20))

@marked("short", lambda x: abs(x) + (x.size > 30))
@pytest.mark.parametrize("n", [20, 40])
def test_short(op, gen, n): op.check(gen(n))

@marked("unproven", lambda x: x)
def test_unproven(op, gen): assert op(gen(20)).size

@marked("coarse", lambda x: np.nextafter(np.nextafter(x, 9), 9), lambda x: np.exp(np.log(x)))
def test_coarse(op, gen): op.check(gen(20, low=1, high=2))
"""


def rows(name="s.csv"):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("known", [[], ["--op-expect=k.toml"]])
def test_forward_edge_cases_and_gradient_are_judged_apart(project, known):
    project.write(SUITE).run("--op-expect=k.toml", "--op-expect-write")
    project.run("--op-report=s.csv", "--op-report=s.md", *known)
    assert {row[0]: row[6:] for row in rows()} == {
        "operator": ["forward", "edge cases", "gradient", "ulp"],
        "bad_gradient": ["supported", "", "wrong", "0"],
        "coarse": ["supported", "", "", "2"],
        "late": ["wrong", "", "partial", "0"],
        "no_nan": ["supported", "partial", "", "0"],
        "right": ["supported", "supported", "supported", "0"],
        "short": ["partial", "", "", "0"],
        "wrong": ["wrong", "", "", ""],
    }
    assert "| no_nan | float32 | supported | partial |  | 0 |" in Path("s.md").read_text()


def test_a_case_that_did_not_run_makes_its_row_partial(project, command):
    project.write(SUITE).run("--op-report=s.csv", "-k", "short", "--op-report=r.json")
    report = project.report()
    report["cases"][1] = {k: v for k, v in report["cases"][1].items() if k != "aspects"}
    report["cases"][1]["outcome"] = "not run"
    Path("r.json").write_text(json.dumps(report))
    command("report", "r.json", "-os.csv")
    assert rows()[1][6] == "partial"


@pytest.mark.parametrize(
    "text",
    [
        "=1+1",
        " @SUM(A1)",
        "a;=cmd",
        "x|y\n# z",
        "<img src=x>&amp;",
        "[a](http://b.c) www.d.e `f` *g*",
        "\x00\x1b\ud800]]>",
    ],
)
def test_names_stay_text(project, command, text):
    report = json.loads((STORED / "report-1.json").read_text())
    report["devices"][0]["name"] = text
    for case in report["cases"]:
        case |= {"operator": text, "reason": text, "message": text, "id": case["id"] + text}
    Path("r.json").write_text(json.dumps(report))
    command("report", "r.json", f"--since={STORED}/report-1.json", "-os.csv", "-os.md", "-os.xml")
    is_plain = text.replace("\n", "").isprintable()
    for row in rows()[1:]:
        assert not any(re.search(r"(^|;)\s*[=+@-]", cell) for cell in row)
        assert row[0].replace("'", "") == text or not is_plain
    markdown = re.sub(r"\\.|&#\d+;", "", Path("s.md").read_text("utf-8").partition("\n")[2])
    assert not re.search(r"[<>&`\[\]\x00\x1b]|://|www\.|\*g\*|\n# z", markdown)
    assert {line.count("|") for line in markdown.splitlines() if line.startswith("|")} == {7}
    names = [suite.get("name") for suite in ElementTree.parse("s.xml").getroot()]
    assert text in names or not is_plain


def test_junit_keeps_the_cards_apart(project, command):
    other = (STORED / "report-1.json").read_text().replace("Acme A1", "Acme B2")
    Path("b.json").write_text(other.replace("nightly", "other").replace('"failed"', '"verified"'))
    assert command("report", STORED / "report-1.json", "b.json", "-o", "r.xml")[0] == 0
    root = ElementTree.parse("r.xml").getroot()
    counts = {s.get("name"): (s.get("tests"), s.get("failures"), s.get("skipped")) for s in root}
    assert counts == {
        "no device": ("4", "0", "4"),
        "Acme A1": ("5", "2", "1"),
        "Acme B2": ("5", "1", "1"),
    }
    assert len({(case.get("classname"), case.get("name")) for case in root.iter("testcase")}) == 14
    case = root.find(".//testcase[@name='test_skewed[acme-npu-float32] on Acme A1']")
    assert case.find("properties/property[@name='device']").get("value") == "Acme A1"
    assert "--op-seed=0" in case.find("failure").text


@pytest.mark.parametrize("kind", ["md", "csv", "xml"])
def test_only_a_file_of_ours_is_replaced(project, command, kind):
    path = Path(f"out.{kind}")
    for _ in range(2):
        assert command("report", STORED / "report-1.json", "-o", path)[0] == 0
    path.write_text("my own")
    assert command("report", STORED / "report-1.json", "-o", path)[0] == 2
    assert path.read_text() == "my own"
