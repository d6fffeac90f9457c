"""The gate fails on any loss against its baseline, and on nothing else."""

import importlib
import sys
from pathlib import Path

import pytest

from benchmarks import baseline
from benchmarks.baseline import CHECKS, DTYPES, Key, Score, parse, render

RIGHT = Key("bmm", "right", "torch", "check", "float32")
WRONG = Key("bmm", "wrong", "drops the tail: of 8", "check", "float16")
OTHER = Key("flip", "wrong", "off by one", "explore", "bfloat16")
RECORDED = {RIGHT: Score(8, 8), WRONG: Score(2, 3), OTHER: Score(0, 1)}


@pytest.fixture
def verdicts(monkeypatch, tmp_path):
    """The script, with a baseline of its own."""
    monkeypatch.setitem(sys.modules, "baseline", baseline)
    module = importlib.import_module("benchmarks.verdicts")
    monkeypatch.setattr(module, "BASELINE", tmp_path / "verdicts.txt")
    module.BASELINE.write_text(render(RECORDED))
    return module


@pytest.fixture
def gate(verdicts, monkeypatch, capsys):
    """Its exit status and output, had the kernels scored as in `found`."""

    def gate(found, *flags):
        monkeypatch.setattr(verdicts, "measure", lambda *_: found)
        return verdicts.main(list(flags)), capsys.readouterr().out

    return gate


def test_the_recorded_verdicts_pass(gate):
    status, text = gate(RECORDED)
    assert status == 0 and "--update" not in text
    assert "op.check: false alarms 0 of 8, misses 1 of 3" in text


def test_a_gain_passes_and_says_how_to_record_it(gate):
    status, text = gate(RECORDED | {OTHER: Score(1, 1)})
    assert status == 0 and "--update" in text
    assert "op.explore, bfloat16, wrong kernel flip: off by one: caught 1/1, and before 0/1" in text


def test_one_more_miss_fails_though_another_kernel_gained(gate):
    status, text = gate(RECORDED | {WRONG: Score(1, 3), OTHER: Score(1, 1)})
    assert status == 1
    assert f"WORSE than the baseline:\n  {WRONG}: caught 1/3, and before 2/3\n\n" in text


@pytest.mark.parametrize("key", RECORDED, ids=str)
def test_a_case_that_did_not_run_fails(gate, key):
    status, text = gate({other: score for other, score in RECORDED.items() if other != key})
    assert status == 1 and f"{key}: in the baseline, but it did not run" in text


@pytest.mark.parametrize(
    ("key", "score", "phrase"),
    [
        (WRONG, Score(2, 2), "ran on 2 inputs, and before on 3"),
        (WRONG, Score(3, 9), "ran on 9 inputs, and before on 3"),
        (WRONG._replace(dtype="float32"), Score(3, 3), "not in the baseline"),
        (WRONG, Score(0, 3), "caught 0/3"),
    ],
)
def test_a_change_of_the_set_or_a_loss_fails_until_it_is_recorded(gate, key, score, phrase):
    found = RECORDED | {key: score}
    status, text = gate(found)
    assert status == 1 and f"{key}: {phrase}" in text
    assert gate(found, "--update")[0] == 0
    assert gate(found)[0] == 0


@pytest.mark.parametrize("flags", [(), ("--update",)])
@pytest.mark.parametrize(
    ("key", "score", "phrase"),
    [
        (RIGHT, Score(7, 8, "false alarm on 1 of 8 inputs"), "false alarm on 1 of 8 inputs"),
        (RIGHT, Score(8, 8, "the case is unchecked"), "the case is unchecked"),
        (OTHER, Score(0, 0, "the case was skipped"), "the case was skipped"),
    ],
)
def test_a_false_alarm_or_a_skip_fails_and_is_never_recorded(
    gate, verdicts, flags, key, score, phrase
):
    status, text = gate(RECORDED | {key: score}, *flags)
    assert status == 1 and f"{key}: {phrase}" in text
    assert parse(verdicts.BASELINE.read_text()) == RECORDED


def test_a_false_alarm_that_was_written_into_the_baseline_still_fails(gate, verdicts):
    found = RECORDED | {RIGHT: Score(7, 8)}
    verdicts.BASELINE.write_text(render(found))
    status, text = gate(found)
    assert status == 1 and f"{RIGHT}: passed only 7/8" in text


def test_a_known_defect_is_named_and_passes(gate):
    status, text = gate(RECORDED | {RIGHT: Score(8, 8, defect="bmm-empty")})
    assert status == 0 and f"{RIGHT}: bmm-empty" in text


@pytest.mark.parametrize("flags", [("--checks", "explore"), ("--operators", "flip")])
def test_a_part_is_compared_and_recorded_alone(gate, verdicts, flags):
    gained = {OTHER: Score(1, 1)}
    assert gate({}, *flags)[0] == 1
    assert gate(gained, *flags)[0] == 0
    assert gate(gained, *flags, "--update")[0] == 0
    assert parse(verdicts.BASELINE.read_text()) == RECORDED | gained


def test_a_misspelt_operator_is_refused(gate, capsys):
    with pytest.raises(SystemExit, match="2"):
        gate({}, "--operators", "flop")
    assert "no case of flop" in capsys.readouterr().err


def test_a_missing_framework_is_named(verdicts, monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", None)
    with pytest.raises(SystemExit, match=r"The gate needs .*paddle.* pip install"):
        verdicts.main([])


def test_a_damaged_row_is_refused():
    with pytest.raises(ValueError, match="line 2 of the baseline"):
        parse("# A comment\n  8/8  8/8  right  bmm: torch\n")


def test_the_committed_baseline_is_as_written_and_covers_each_check_and_dtype():
    text = Path(baseline.__file__).with_name("verdicts.txt").read_text("utf-8")
    recorded = parse(text)
    assert render(recorded) == text
    assert {(key.label, key.check, key.dtype) for key in recorded} == {
        (label, check, dtype)
        for label in ("right", "wrong")
        for check in CHECKS
        for dtype in DTYPES
    }
    assert not baseline.compare(recorded, recorded).fails
