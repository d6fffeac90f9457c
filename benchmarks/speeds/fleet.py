"""The work of a nightly fleet: many known failures, and many shards."""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from speeds.rows import Row
from speeds.suites import best_in_turn, launch, ours


def rows(scale: float) -> Iterator[Row]:
    cases = max(1, round(5 * scale)) * 1000
    with tempfile.TemporaryDirectory() as folder:
        plain = ours(Path(folder), cases)
        reported = replace(plain, flags=("--op-report=r.json",))
        reported.run()
        report = json.loads((plain.path / "r.json").read_text("utf-8"))
        entry = '[[xfail]]\nid = "{}"\nerror = "values"\nreason = "wrong"\n'.format
        (plain.path / "k.toml").write_text("".join(entry(case["id"]) for case in report["cases"]))
        known = replace(plain, flags=("--op-expect=k.toml",))
        listed, told, alone = best_in_turn([known, reported, plain], 3)
        work = f"{cases:,} cases with {cases:,} known failures"
        yield Row(work, "without them", listed.seconds, alone.seconds, 1.3)
        yield Row(
            f"{cases:,} cases with a JSON report", "without it", told.seconds, alone.seconds, None
        )

        shards = max(10, round(300 * scale))
        for number in range(shards):
            own = [case | {"id": f"{number}/{case['id']}"} for case in report["cases"][:500]]
            run = report["runs"][0] | {"host": f"host{number}"}
            text = json.dumps(report | {"runs": [run], "cases": own})
            (plain.path / f"shard{number}.json").write_text(text)
        command = [
            sys.executable,
            "-m",
            "pytest_opverify",
            "report",
            "-oall.json",
            "-oall.xml",
            "-oall.md",
        ]
        few, many = (
            launch([*command, *(f"shard{n}.json" for n in range(count))], plain.path)[0]
            for count in (shards // 10, shards)
        )
    work, peer = f"Merging {shards} shards of 500 cases", f"our {shards // 10}"
    yield Row(f"{work}, time", peer, many.seconds, few.seconds, 11)
    yield Row(f"{work}, memory", peer, many.megabytes, few.megabytes, 11, "MB")
