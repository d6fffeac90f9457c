import json
import sys

import pytest

HEAD = {"format": "pytest-opverify recording", "version": 1, "versions": {"torch": "2.13.0"}}


class Files:
    """Recordings in a project, and the results of replaying them."""

    def __init__(self, project):
        self.project = project

    def lines(self, name="a.jsonl"):
        return [json.loads(line) for line in (self.project.path / name).read_text().splitlines()][
            1:
        ]

    def write(self, *calls, name="a.jsonl", head=HEAD, backend="torch"):
        """A call is a line of text, or an operator's name with its arguments."""

        def line(call):
            if isinstance(call, str):
                return call
            return json.dumps({"count": 1, "backend": backend, "op": call[0], "args": call[1:]})

        text = "\n".join([json.dumps(head), *map(line, calls)])
        (self.project.path / name).write_text(text + "\n")

    def replay(self, *flags, name="a.jsonl", place="cpu", spawn=False):
        run = self.project.spawn if spawn else self.project.run
        found = run(f"--op-replay={name}", f"--op-place={place}", "--op-report=r.json", *flags)
        found.cases = self.project.report()["cases"]
        found.by_operator = {}
        for case in found.cases:
            found.by_operator.setdefault(case["operator"], set()).add(case["outcome"])
        found.reasons = {case["operator"]: case.get("reason", "") for case in found.cases}
        return found


@pytest.fixture(autouse=True)
def nothing_compiled():
    """A recording would name the compiled code that an earlier test has left in the process."""
    if "torch._dynamo" in sys.modules:
        sys.modules["torch"].compiler.reset()


@pytest.fixture
def files(project):
    return Files(project)


@pytest.fixture
def tensor():
    return lambda *shape, dtype="float32", **more: {"shape": shape, "dtype": dtype, **more}
