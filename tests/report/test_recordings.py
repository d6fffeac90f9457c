"""The answer for a recorded program, in the summary and the JSON report."""

import json
from dataclasses import replace

import pytest

from pytest_opverify.__main__ import main
from pytest_opverify.report import document, terminal
from pytest_opverify.report.record import FALLS_BACK, KNOWN_SKIP, NOT_REBUILT, Report, Result, Run
from pytest_opverify.report.recordings import answers

CARD = ("toy:0", "Toy T1", "torch", "2.9")
RUN = Run("finished", "2026-01-01T00:00:00", 0, "pytest", "host", {})


def call(operator, calls, outcome="verified", reason="", digest="0", **more):
    fields = {
        "id": f"step.jsonl::{operator}[torch-toy-float32-{digest}]",
        **{"backend": "torch", "place": "toy", "redirect": "", "dtype": "float32", "mode": "eager"},
        **{"ran": True, "device": CARD, "recording": "step.jsonl", "recorded": 1000},
    }
    return Result(operator, outcome=outcome, reason=reason, calls=calls, **fields | more)


STEP = [
    call("addmm", 700),
    call("add", 87),
    call("add", 3, "failed", digest="1"),
    call("relu", 24, "crashed"),
    call("tanh", 30, "xfailed", "T-1"),
    call("gelu", 2, "skipped", KNOWN_SKIP + "T-2"),
    call("cumsum", 12, "not implemented", "no kernel"),
    call("sort", 4, "not implemented", FALLS_BACK + "sort"),
    call("topk", 6, "fell back", "topk ran on the CPU"),
    call("index", 9, "skipped", NOT_REBUILT + "it has a mask"),
    call("dropout", 20, "uncompared", "it is random"),
    call("erf", 2, "bad reference"),
    call("line 57", 1, "skipped", NOT_REBUILT + "the line is damaged", dtype="", device=()),
]


def summary(results):
    return [line.text for line in terminal.render(results)]


def written(path, results, seed=0):
    report = Report([replace(RUN, seed=seed)], results, {})
    path.write_text(document.dumps(document.to_document(report)))
    return str(path)


def test_the_summary_says_each_thing_once():
    assert summary(STEP) == [
        "operator  backend  place  result   dtypes",
        "add       torch    toy    FAILED   float32(1/2)",
        "gelu      torch    toy    skipped  float32",
        "relu      torch    toy    CRASHED  float32",
        "tanh      torch    toy    xfailed  float32",
        "",
        "toy:0 is Toy T1 (torch 2.9)",
        "",
        "step.jsonl on torch toy (Toy T1): 78.7% of 1000 calls verified (2 of 13 distinct calls)",
        "  wrong: relu (24 calls), add (3 of 90 calls)",
        "  wrong (known): tanh (30 calls), gelu (2 calls)",
        "  missing: cumsum (12 calls)",
        "  falls back: topk (6 calls), sort (4 calls)",
        "  no verdict (uncompared: it is random): dropout (20 calls)",
        "  no verdict (it cannot be replayed: it has a mask): index (9 calls)",
        "  no verdict (bad reference): erf (2 calls)",
        "  no verdict (it cannot be replayed: the line is damaged): line 57 (1 call)",
        "  not run: 100 calls",
        "",
        summary([replace(result, recording="") for result in STEP])[-1],
    ]
    assert summary(STEP[::-1]) == summary(STEP)


def test_other_cases_keep_their_lines():
    own = [replace(result, recording="") for result in STEP]
    words = [line.split() for line in summary([*own, *STEP])]
    assert all(line.split() in words for line in summary(own)[:-1])


@pytest.mark.parametrize(
    ("calls", "recorded", "text", "colour"),
    [
        (10, 10, "100%", "green"),
        (10**9 - 1, 10**9, "99.9%", "yellow"),
        (2, 3, "66.6%", "yellow"),
        (1, 3000, "0.03%", "yellow"),
        (1, 10**9, "0.0000001%", "yellow"),
    ],
)
def test_only_all_is_100_percent_and_only_none_is_0(calls, recorded, text, colour):
    lines = terminal.render([call("add", calls, recorded=recorded)])
    (line,) = (line for line in lines if line.text.startswith("step.jsonl"))
    assert f": {text} of " in line.text and line.colour == colour


def test_counts_that_do_not_add_up_hide_no_gap():
    (answer,) = answers([call("add", 1000), call("relu", 0, "failed")])
    assert (answer.percent, answer.not_run) == (99.9, 0)


@pytest.mark.parametrize("outcome", ["redirected", "verified"])
def test_a_redirected_place_is_never_verified(outcome):
    results = [call("add", 1000, outcome, redirect="cpu", mode="compile")]
    assert answers(results)[0].verified == 0
    assert (
        "step.jsonl on torch compile toy, redirected to cpu (Toy T1): not verified, since none of "
        "its calls ran on toy"
    ) in summary(results)


def test_an_absent_place_has_no_block():
    results = [call("add", 999, "absent", "no such card", device=()), STEP[-1]]
    assert summary(results) == [
        "toy: 1 case not run (torch: no such card)",
        "cases: 0 verified, 1 skipped, 1 not run",
    ]


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (call("add", 5, "not run"), "not run: the run ended early"),
        (call("add", 5, "broken", "it hangs", device=()), "broken: it hangs"),
        (call("add", 5, "unchecked", weaknesses=("all NaN",)), "unchecked: all NaN"),
    ],
)
def test_a_call_without_a_verdict_has_its_reason(result, reason):
    lines = [line for line in summary([result]) if reason.split(": ")[1] in line]
    assert lines == [f"  no verdict ({reason}): add (5 calls)"]


def test_a_merge_counts_a_case_once_for_each_device(tmp_path, capsys):
    newer, other = (*CARD[:3], "3.0"), ("toy:0", "Toy T2", *CARD[2:])
    runs = [
        [call("add", 600), call("relu", 300), STEP[-1]],
        [call("add", 600), call("mul", 99)],
        [call("add", 600, device=newer), call("relu", 300, "failed", device=newer)],
        [replace(call("mul", 99), id="models/" + call("mul", 99).id)],
        [call("add", 600, device=other)],
    ]
    files = [written(tmp_path / f"{n}.json", own, n) for n, own in enumerate(runs)]
    assert main(["report", *files, files[0], f"-o{tmp_path}/all.json"]) == 0
    found = json.loads((tmp_path / "all.json").read_text())["recordings"]
    names = ("device", "verified", "not_run", "cases")
    assert [[one[name] for name in names] for one in found] == [
        ["Toy T1", 699, 0, 4],
        ["Toy T2", 600, 399, 2],
    ]
    assert "(Toy T1): 69.9% of 1000 calls verified (2 of 4 distinct" in capsys.readouterr().out


def test_a_file_that_was_recorded_anew_is_kept_apart():
    found = answers([call("add", 5, recorded=10), call("mul", 6, recorded=11)])
    assert [(one.verified, one.calls) for one in found] == [(5, 10), (6, 11)]


def test_the_json_is_derived_and_in_the_manual(tmp_path, root):
    path = tmp_path / "r.json"
    written(path, STEP)
    report = json.loads(path.read_text())
    (answer,) = report["recordings"]
    gap, add = answer["gaps"][0], {"operator": "add", "calls": 3, "of": 90}
    assert (gap["standing"], gap["calls"], gap["operators"][1]) == ("wrong", 27, add)
    assert answer["verified"] + answer["not_run"] + sum(g["calls"] for g in answer["gaps"]) == 1000
    manual = (root / "docs/reports.md").read_text()
    assert [key for key in (*answer, *gap, *add, "recorded") if f"`{key}`" not in manual] == []
    path.write_text(json.dumps(report | {"recordings": "stale"}))
    assert document.to_document(document.read_report(path))["recordings"] == [answer]
    written(path, [call("add", 0, recording="")])
    assert "recordings" not in json.loads(path.read_text())


def test_a_large_recording_has_a_short_summary():
    outcomes = ("verified", "flaky", "not implemented", "fell back", "skipped", "uncompared")
    results = [
        call(f"op{n % 701}", 1, outcomes[n % 6], f"{n} " * 99, str(n), differences=("it wraps",))
        for n in range(30_000)
    ]
    lines = summary(results)
    assert len(lines) < 65 and max(map(len, lines)) < 700
    assert lines[21].startswith("and 681 more with wrong calls")
    assert any(line.startswith("  wrong: ") and line.endswith(" and 693 more") for line in lines)
    assert lines[-4] == "  and 9994 more reasons for no verdict (9994 calls)" and "-rs" in lines[-3]


def test_a_users_text_cannot_drive_the_terminal():
    text = "a\x1b[2J\nb"
    device = ("toy", text, "torch", "2")
    lines = summary([call(text, 1, "skipped", text, recording=text, device=device)])
    assert all(map(str.isprintable, lines)) and "".join(lines).count(repr(text)) == 5
