"""Drives the plugin through pytester, as a user would."""

import importlib.util
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import sysconfig
import textwrap
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
from _pytest.pytester import SysModulesSnapshot
from hypothesis import settings

from pytest_opverify.__main__ import main

ROOT = Path(__file__).parent.parent
DEVICES = ROOT / "tests" / "devices"

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

PATIENCE = 300
"""Seconds. A pytest that a test has started and that hangs must not hold up the whole run."""
LIBRARIES = ("paddle", "torch", "jax", "onnxruntime", "cupy", "dpnp")
DEVICE_LINE = re.compile(r"\w+(:\d+)? is .* \(.*\)$")
HEADER = """\
import numpy as np
import pytest
from pytest_opverify import assert_close, op_case
"""

# A vendor's backend: its "gpu" and "npu" hold arrays in boxes, which NumPy cannot open.
ACME = """
import numpy as np
from pytest_opverify import Backend, PlaceUnavailable

class Box:
    def __init__(self, data, kind):
        self.data, self.kind = data, kind

class Acme(Backend):
    name = "acme"

    def extra_kinds(self):
        return ["npu"]

    def device(self, kind, index):
        if kind == "xpu" or index > 1:
            raise PlaceUnavailable("no such card")
        return f"acme/{kind}/{index}"

    def is_tensor(self, value):
        return isinstance(value, Box)

    def to_tensor(self, array, place):
        return Box(array.copy(), place.kind)

    def to_numpy(self, tensor, place):
        assert tensor.kind == place.kind, "on another place"
        return tensor.data.copy()

    def operator(self, name):
        return {
            "twice": lambda x: Box(x.data * 2, x.kind),
            "skewed": lambda x: Box(x.data + (x.kind != "cpu"), x.kind),
        }.get(name)

    def operator_names(self):
        return ["twice", "skewed"]

def pytest_opverify_backends():
    return [Acme()]
"""


@dataclass
class Run:
    code: int
    text: str

    @property
    def outcomes(self):
        """From the id without its file, in the order of the run, to the worst outcome."""
        found = re.findall(
            r"^\S+?::(\S+) (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)", self.text, re.M
        )
        return {name: outcome.lower() for name, outcome in found}

    @property
    def ids(self):
        return list(self.outcomes)

    @property
    def rows(self):
        """The summary's table: from "operator backend place" to "result dtypes", joined by "; "."""
        rows = {}
        words = "verified|FAILED|bad reference|fell back|unchecked|redirected|uncompared|skipped"
        words += "|no kernel|xfailed|FLAKY|not implemented"
        for line in self.summary[1:]:
            if match := re.fullmatch(rf"([^:\s]\S*(?<!:) [^(]*?) ((?:{words}) .*)", line):
                rows[match[1]] = "; ".join(filter(None, (rows.get(match[1]), match[2])))
        return rows

    def having(self, outcome):
        return [name for name, found in self.outcomes.items() if found == outcome]

    @property
    def summary(self):
        """Our section but for the devices and the tolerance used, with runs of spaces folded."""
        lines = (line for line in self._section if not DEVICE_LINE.match(line))
        return [line for line in lines if not line.startswith("tolerance: ")]

    @property
    def devices(self):
        return list(filter(DEVICE_LINE.match, self._section))

    @property
    def header(self):
        return re.findall(r"^opverify: (.*)", self.text, re.M)

    @property
    def _section(self):
        section = re.search(r"= operator verification.*?\n(.*?)^[=!]", self.text, re.M | re.S)
        return (
            [" ".join(line.split()) for line in section[1].splitlines() if line] if section else []
        )

    def assert_green(self, passed):
        assert (self.code, len(self.having("passed"))) == (0, passed), self.text

    def assert_refused(self, *phrases):
        """A usage or collection error that says these things, and shows no traceback."""
        assert self.code in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.USAGE_ERROR), self.text
        assert "INTERNALERROR" not in self.text
        assert not re.search(r"\.py:\d+: in |Traceback", self.text), self.text
        for phrase in phrases:
            assert phrase in self.text


class Project:
    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path

    def write(self, source, name="test_it"):
        self.pytester.makepyfile(**{name: HEADER + textwrap.dedent(source)})
        return self

    def ini(self, text):
        self.pytester.makeini("[pytest]\n" + textwrap.dedent(text))
        return self

    def conftest(self, source="", *, acme=False, name="conftest"):
        self.pytester.makepyfile(**{name: ACME * acme + textwrap.dedent(source)})
        return self

    def without_frameworks(self, source="", **options):
        """For `spawn`: as on a machine that has NumPy alone."""
        hide = f"import sys; sys.modules.update(dict.fromkeys({LIBRARIES}))\n"
        return self.conftest(hide + textwrap.dedent(source), **options)

    def run(self, *args):
        return self._finish(self.pytester.runpytest_inprocess("-p", "pytest_opverify", "-v", *args))

    def spawn(self, *args, load=("-p", "pytest_opverify")):
        return self._finish(
            self.pytester.runpytest_subprocess(*load, "-v", *args, timeout=PATIENCE)
        )

    def shell(self, command):
        """Run a command that begins with `pytest` through a real shell."""
        assert command.startswith("pytest ")
        words = ("sh", "-c", f'"$0" -m {command} -v', sys.executable)
        return self._finish(self.pytester.run(*words, timeout=PATIENCE))

    def report(self, name="r.json"):
        return json.loads((self.path / name).read_text())

    def outcomes(self, name="r.json"):
        """Those of a report's cases, in the order of their ids."""
        return [case["outcome"] for case in self.report(name)["cases"]]

    def _finish(self, result):
        # Bytecode would outlive an edit that keeps a file's size and falls in the same second.
        sources = list(self.path.rglob("*.py"))
        for cache in {Path(importlib.util.cache_from_source(path)).parent for path in sources}:
            for compiled in cache.glob("*.pyc"):
                compiled.unlink()
        return Run(result.ret, "\n".join([*result.outlines, *result.errlines]))


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(DEVICES), prepend=os.pathsep)
    monkeypatch.syspath_prepend(DEVICES)
    monkeypatch.setenv("PYTEST_PLUGINS", "no_accelerators")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("COLUMNS", "200")
    for name in ("PYTEST_XDIST_WORKER", "OPVERIFY_REQUIRE_FRAMEWORKS", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(name, raising=False)
    return Project(pytester)


@pytest.fixture
def real_project(project, monkeypatch):
    """A project that sees this machine's accelerators."""
    monkeypatch.delenv("PYTEST_PLUGINS")
    return project


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Compile a source file of `tests/devices` into a directory of its own."""

    def build(name, *flags):
        if sys.platform != "linux" or not shutil.which("g++"):
            pytest.skip("g++ for Linux is not installed")
        library = tmp_path_factory.mktemp(name) / f"lib{name}.so"
        command = ["g++", "-shared", "-fPIC", DEVICES / f"{name}.cc", "-o", library, *flags]
        subprocess.run(command, check=True)
        return library

    return build


@pytest.fixture(scope="session", autouse=True)
def keep_libraries_loaded(tmp_path_factory):
    """pytester forgets the modules that a run imports, but no framework can be loaded twice."""
    projects, restore = str(tmp_path_factory.getbasetemp()), SysModulesSnapshot.restore

    def restore_projects_only(snapshot):
        libraries = {
            name: module
            for name, module in list(sys.modules.items())
            if module is not None
            and projects not in str(getattr(module, "__dict__", {}).get("__spec__"))
        }
        restore(snapshot)
        sys.modules.update(libraries | sys.modules)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SysModulesSnapshot, "restore", restore_projects_only)
        yield


def import_framework(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip(name)


@pytest.fixture(scope="session")
def paddle():
    return import_framework("paddle")


@pytest.fixture(scope="session")
def toy_plugin(paddle, build):
    if paddle.is_compiled_with_cuda() or paddle.is_compiled_with_xpu():
        pytest.skip("needs a CPU build of Paddle")
    home = Path(paddle.__file__).parent
    folders = (home / "include", home / "include/third_party", sysconfig.get_paths()["include"])
    libraries = (home / "base/libpaddle.so", *home.glob("libs/libphi_core.so"))
    flags = ("-std=c++17", "-DPADDLE_WITH_CUSTOM_DEVICE", *(f"-I{folder}" for folder in folders))
    if "get_device_properties" in (home / "include/paddle/phi/backends/device_ext.h").read_text():
        flags += ("-DTOY_HAS_PROPERTIES",)
    return build("paddle_toy", *flags, "-Wl,--no-as-needed", *libraries)


@pytest.fixture
def toy(project, toy_plugin, monkeypatch):
    """A project whose Paddle has the device of `tests/devices/paddle_toy.cc`. For `spawn`."""
    monkeypatch.setenv("CUSTOM_DEVICE_ROOT", str(toy_plugin.parent))
    return project


@pytest.fixture(scope="session")
def torch():
    return import_framework("torch")


@pytest.fixture(scope="session")
def torch_library(torch, build):
    """For `TOY_LIBRARY`, which `tests/devices/torch_toy.py` loads."""
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot register a device from Python")
    home = Path(torch.__file__).parent
    flags = (f"-I{home / 'include'}", f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu")
    return build("torch_toy", "-std=c++20", *flags)


@pytest.fixture(scope="session")
def jax():
    return import_framework("jax")


@pytest.fixture(scope="session")
def onnxruntime():
    pytest.importorskip("onnx")
    return import_framework("onnxruntime")


@pytest.fixture
def command(capfd):
    """Runs `python -m pytest_opverify`. Gives its status, and its lines with spaces folded."""

    def command(*args):
        capfd.readouterr()
        code = main(list(map(str, args)))
        return code, [" ".join(line.split()) for line in "".join(capfd.readouterr()).splitlines()]

    return command


@pytest.fixture
def root():
    return ROOT


# A shell starts its background jobs with SIGINT ignored, and their children inherit that.
INTERRUPTIBLE = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture(scope="session", autouse=True)
def no_core_dumps():
    limits = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (0, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_CORE, limits)


@pytest.fixture
def background(project):
    """Starts Python in a process group of its own, which ends with the test."""
    started = []

    def start(*args):
        with (project.path / f"output{len(started)}.txt").open("w") as output:
            started.append(
                subprocess.Popen(
                    [sys.executable, "-c", INTERRUPTIBLE, sys.executable, *args],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            )
        return started[-1]

    yield start
    for process in started:
        try:
            os.killpg(process.pid, signal.SIGKILL)
        except ProcessLookupError:
            continue
        process.wait()


@pytest.fixture
def wait_for():
    def wait_for(condition):
        deadline = time.monotonic() + 120
        while not (found := condition()):
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.05)
        return found

    return wait_for
