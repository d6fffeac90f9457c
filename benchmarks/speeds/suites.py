"""Whole runs of pytest, each in a new process: many small cases, and none at all."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

from speeds.rows import Row

_OFF = ("-pno:pytest_opverify",)
# Other plugins would add to both sides, and flatter the ratio.
_OTHERS_OFF = [
    f"-pno:{name}" for name in entry_points(group="pytest11").names - {"pytest_opverify"}
]
# Each test has two dtypes and 50 lengths, and each file ten tests.
_CASES_IN_FILE = 1000
_HEAD = "import numpy as np\nimport pytest\n"
_OURS = """
@op_case("add", ref=np.add, backends="{backend}", places="cpu", dtypes=["float32", "float64"])
@pytest.mark.parametrize("n", range(50, 100))
def test_add_{number}(op, gen, n):
    op.check(gen(n), gen(n))
"""
_PLAIN = """
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("n", range(50, 100))
def test_add_{number}(dtype, n):
    rng = np.random.default_rng(n)
    x, y = rng.uniform(-1, 1, n).astype(dtype), rng.uniform(-1, 1, n).astype(dtype)
    np.testing.assert_allclose(np.add(x, y), x.astype(float) + y.astype(float), rtol=1e-6)
"""
_GENERIC_HEAD = """
import torch
from torch.testing import make_tensor
from torch.testing._internal.common_device_type import dtypes, instantiate_device_type_tests
from torch.testing._internal.common_utils import TestCase, parametrize

class TestAdd(TestCase):
"""
_GENERIC = """
    @dtypes(torch.float32, torch.float64)
    @parametrize("n", range(50, 100))
    def test_add_{number}(self, device, dtype, n):
        x, y = (make_tensor(n, device=device, dtype=dtype, low=-1, high=1) for _ in "xy")
        expected = np.add(x.double().numpy(), y.double().numpy())
        self.assertEqual(torch.add(x, y), torch.from_numpy(expected).to(dtype))
"""
_GENERIC_TAIL = '\ninstantiate_device_type_tests(TestAdd, globals(), only_for="cpu")\n'


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    megabytes: float


@dataclass(frozen=True)
class Project:
    path: Path
    flags: tuple[str, ...]
    outcome: str
    """What its output must say."""

    def run(self) -> Cost:
        command = [sys.executable, "-m", "pytest", "-q", *_OTHERS_OFF, *self.flags]
        cost, text = launch(command, self.path)
        if self.outcome not in text:
            sys.exit(f"expected {self.outcome!r} from {self.path.name}:\n{text[-3000:]}")
        return cost


def launch(command: list[str], folder: Path) -> tuple[Cost, str]:
    # With bytecode, as in any installation, but none of it left in the checkout.
    env = os.environ | {"PYTHONPYCACHEPREFIX": str(folder.parent / "bytecode")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    env.pop("PYTEST_DISABLE_PLUGIN_AUTOLOAD", None)
    launcher = [sys.executable, "-I", "-S", str(Path(__file__).with_name("launch.py"))]
    text = subprocess.check_output([*launcher, *command], cwd=folder, env=env, text=True)
    seconds, peak = map(float, text.splitlines()[-1].split())
    return Cost(seconds, peak / 1e6), text


def _write(path: Path, cases: int, head: str, test: str, tail: str = "", **fields: str) -> Path:
    path.mkdir()
    (path / "pytest.ini").touch()
    text = head + "".join(test.format(number=number, **fields) for number in range(10)) + tail
    for number in range(cases // _CASES_IN_FILE):
        (path / f"test_{number}.py").write_text(_HEAD + text)
    return path


def ours(root: Path, cases: int, backend: str = "numpy") -> Project:
    head = "from pytest_opverify import op_case\n"
    path = _write(root / f"{backend}{cases}", cases, head, _OURS, backend=backend)
    return Project(path, (), f"cases: {cases} verified")


def plain(root: Path, cases: int) -> Project:
    return Project(_write(root / "plain", cases, "", _PLAIN), _OFF, f"{cases} passed")


def generic(root: Path, cases: int) -> Project:
    path = _write(root / "generic", cases, _GENERIC_HEAD, _GENERIC, _GENERIC_TAIL)
    return Project(path, _OFF, f"{cases} passed")


def best_in_turn(projects: list[Project], rounds: int) -> list[Cost]:
    costs = [[project.run() for project in projects] for _ in range(rounds)]
    return [min(own) for own in zip(*costs, strict=True)]


def _cases(scale: float) -> int:
    return max(1, round(10 * scale)) * _CASES_IN_FILE


def case_rows(scale: float) -> Iterator[Row]:
    cases = _cases(scale)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        we, they = best_in_turn([ours(root, cases), plain(root, cases)], 4)
        yield Row(f"{cases:,} cases on NumPy", "`parametrize`", we.seconds, they.seconds, 1.7)
        on_torch = ours(root, cases, "torch")
        left_out = Project(on_torch.path, ("--op-dtype=int8",), "deselected")
        we, they, none = best_in_turn([on_torch, generic(root, cases), left_out], 3)
        yield Row(f"{cases:,} cases on torch", "device-generic", we.seconds, they.seconds, 1)
        yield Row("The same, all left out by a flag", "run", none.seconds, we.seconds, None)


def growth_rows(scale: float) -> Iterator[Row]:
    cases = _cases(scale)
    with tempfile.TemporaryDirectory() as folder:
        few, many = ours(Path(folder), cases), ours(Path(folder), 10 * cases)
        few.run()  # It writes the bytecode.
        # A long run cannot dodge the machine's slow spells, so the short ones may not either.
        before, large, after = (few.run(), few.run()), many.run(), (few.run(), few.run())
    seconds = statistics.mean(cost.seconds for cost in (*before, *after))
    work, peer = f"{10 * cases:,} cases", f"our {cases:,}"
    yield Row(f"{work}, time", peer, large.seconds, seconds, 11)
    yield Row(f"{work}, memory", peer, large.megabytes, after[0].megabytes, 11, "MB")


def start_rows(scale: float) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        path = _write(Path(folder) / "project", 0, "", "")
        (path / "test_one.py").write_text("def test_one():\n    pass\n")
        on, off = (Project(path, flags, "1 passed") for flags in ((), _OFF))
        runs = [on, off, off, on] * max(3, int(75 * scale))
        seconds = [project.run().seconds for project in runs]
    pairs = [
        *zip(seconds[::4], seconds[1::4], strict=True),
        *zip(seconds[3::4], seconds[2::4], strict=True),
    ]
    # The noise is larger than the difference, and neighbours in time share most of it.
    ratio = statistics.median(we / they for we, they in pairs)
    theirs = statistics.median(they for _, they in pairs)
    yield Row("A project of one plain test", "plugin off", ratio * theirs, theirs, 1.25)
