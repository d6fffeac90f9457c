"""`--op-replay`: collects a test for each call of a source, on each place."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_opverify import _compat
from pytest_opverify.core.case import Case, Kernel, Obstacle, Replayed
from pytest_opverify.core.dtypes import DType
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.oracle import Oracle
from pytest_opverify.op import Op
from pytest_opverify.plugin.backends import machine_of
from pytest_opverify.plugin.collection import OPERATOR_NAMES, REPLAYED_CASE, marks_of
from pytest_opverify.plugin.expansion import Expander, Spec
from pytest_opverify.plugin.options import SELECTION
from pytest_opverify.replay.calls import Call
from pytest_opverify.replay.check import Replay
from pytest_opverify.replay.sources import read_calls
from pytest_opverify.report.record import NOT_REBUILT

__tracebackhide__ = True

OPINFO = "opinfo"
_CALL = pytest.StashKey[Call]()


@dataclasses.dataclass
class _Source:
    given: str
    """As the user wrote it."""
    path: Path | None
    tests: set[str] = dataclasses.field(default_factory=set)
    """Those that are asked for by name, if any."""


class Replays:
    def __init__(self, config: pytest.Config) -> None:
        sources: dict[Path | None, _Source] = {}
        for text in config.getoption("op_replay"):
            given, _, test = text.partition("::")
            path = None if given == OPINFO else _absolute(config, given)
            if path and not (given.strip() and path.is_file()):
                raise pytest.UsageError(
                    f"--op-replay: {given!r} is no file. Name a recording, a file of "
                    f"PaddleAPITest's calls, or {OPINFO}."
                )
            sources.setdefault(path, _Source(given, path)).tests.update(filter(None, [test]))
        self._by_name = {_name_of(path, sources): source for path, source in sources.items()}
        # Without a path pytest would also run the project's tests.
        paths = config.args if config.args_source == config.ArgsSource.ARGS else []
        config.args = [text for text in paths if not self._take(config, text)]

    def _take(self, config: pytest.Config, text: str) -> bool:
        """An id of one of our tests may stand among the paths too."""
        given, _, test = text.partition("::")
        for name, source in self._by_name.items():
            if given == name or _absolute(config, given) == source.path:
                source.tests.update(filter(None, [test]))
                return True
        return False

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session):
            # Not as files among the paths, for which pytest would load the conftest beside each.
            report.result += [
                Recording.from_parent(collector, name=name, nodeid=name, source=source)
                for name, source in self._by_name.items()
            ]
        return report


def _name_of(path: Path | None, every: Iterable[Path | None]) -> str:
    """The file's name, with only as many folders as tell it from the others."""
    parts = path.parts if path else (OPINFO,)
    others = [other.parts for other in every if other and other != path]
    count = 1
    while any(other[-count:] == parts[-count:] for other in others):
        count += 1
    return "/".join(parts[-count:])


def _absolute(config: pytest.Config, text: str) -> Path:
    return (config.invocation_params.dir / Path(text).expanduser()).resolve()


def replay(op: Op, request: pytest.FixtureRequest) -> None:
    Replay(op, request.node.stash[_CALL]).judge()


class CallTest(pytest.Function):
    def reportinfo(self) -> tuple[Path | str, int | None, str]:
        source: Any = self.parent
        line = self.stash[_CALL].line if _CALL in self.stash else 0
        return source.source.path or OPINFO, max(line - 1, 0), self.name


class Recording(pytest.Collector):
    def __init__(self, *, source: _Source, **rest: Any) -> None:
        super().__init__(**rest)
        self.source = source
        self._expanded = functools.cache(self._expand)

    def collect(self) -> Iterator[pytest.Item]:
        try:
            cases = [*self._cases()]
        except UsageError as error:
            # A test that fails, since an error here would keep the other sources from running.
            fail = functools.partial(pytest.fail, f"--op-replay: {error}", pytrace=False)
            yield CallTest.from_parent(self, name="read", callobj=lambda: fail())
            return
        for name, call, case in cases:
            test = CallTest.from_parent(self, name=name, callobj=replay)
            _compat.reparse_id(test)
            test.stash[REPLAYED_CASE], test.stash[_CALL] = case, call
            for mark in marks_of(case):
                test.add_marker(mark)
            yield test

    def _cases(self) -> Iterator[tuple[str, Call, Case]]:
        selection, wanted = self.config.stash[SELECTION], self.source.tests
        calls, totals, met = self._calls(), Counter[str](), set[str]()
        for call, dtypes in calls:
            totals[call.backend] += call.count * len(dtypes)
        for call, dtypes in calls:
            operator = call.operator or f"line {call.line}"
            aliases = tuple({call.plain_name, call.plain_name.strip("_")} - {operator, ""})
            own = {
                "operator": operator,
                "aliases": tuple(sorted(aliases)),
                "op": call.name,
                "kernel": Kernel(),  # Only the rehearsal tells.
                "variant": call.key,
                "may_lack": True,
                "replayed": Replayed(
                    self.source.given, self.name, call.count, totals[call.backend]
                ),
            }
            names = dataclasses.replace(_SPEC, test_name=operator, aliases=aliases).names
            self.config.stash.setdefault(OPERATOR_NAMES, set()).update(names)
            if not any(map(selection.names.allows, names)):
                continue
            for case in (case for dtype in dtypes for case in self._expanded(call.backend, dtype)):
                case = dataclasses.replace(case, **own)  # type: ignore[arg-type]
                if call.problem and not case.obstacle:
                    obstacle = Obstacle("skipped", NOT_REBUILT + call.problem)
                    dtype = case.dtype if call.tensors or call.results else None
                    case = dataclasses.replace(case, obstacle=obstacle, dtype=dtype)
                name = f"{operator.replace('::', '.')}[{case.id}]"
                found = wanted & {name, name.partition("[")[0]}
                met |= found
                if found or not wanted:
                    yield name, call, case
        if wanted - met:
            raise UsageError(f"{self.name} has no test {min(wanted - met)} that the flags allow.")

    def _calls(self) -> list[tuple[Call, list[DType]]]:
        if self.source.path is not None:
            return [(call, [call.dtype]) for call in read_calls(self.source.path)]
        selection = self.config.stash[SELECTION]
        if obstacle := machine_of(self.config, self.config.hook).by_name()["torch"].obstacle:
            raise UsageError(f"{OPINFO} needs torch, but {obstacle.reason}.")
        from pytest_opverify.replay import opinfo

        def chosen(dtypes: list[DType]) -> list[DType]:
            """Each dtype takes minutes."""
            usual = [dtype for dtype in dtypes if dtype.name in ("float32", "int64")]
            every = [*filter(selection.allows_dtype, dtypes)]
            return sorted(every, key=str) if selection.dtypes else sorted(usual, key=str)[:1]

        return [(call, chosen(dtypes)) for call, dtypes in opinfo.read_calls()]

    def _expand(self, backend: str, dtype: DType) -> list[Case]:
        config = self.config
        selection = config.stash[SELECTION]
        spec = dataclasses.replace(
            _SPEC, dtypes=(dtype,), backends=(backend,), modes=selection.modes.values or None
        )
        unnamed = dataclasses.replace(selection, names=type(selection.names)("--op-name"))
        machine, hook = machine_of(config, config.hook), config.hook.pytest_opverify_dtypes
        return Expander(spec, unnamed, machine, hook).cases()


_SPEC = Spec(None, "", Oracle(), None, None, None, None, None, None, has_device=True)
