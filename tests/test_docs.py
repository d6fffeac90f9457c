"""The examples of the README and the manual run, and their links and flags exist."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)
# The first three have tests of their own below, and the defects have one in tests/catalog.
RUN_ELSEWHERE = ("get-started.md", "catalog.md", "replay.md", "defects.md")
# What another machine or another version of NumPy may print differently.
VARYING = {
    r"^cpu is .* \(numpy \S+\)$": "cpu is PROCESSOR",
    r" in \d+\.\d+s$": " in TIME",
    # Both the largest error and the case that has it depend on the order of NumPy's additions.
    r"^(tolerance: at most) \d+% (of a bound was used \(.*, )\w+\).*": r"\1 SHARE \2DTYPE)",
    # Whether the reference refuses a sample depends on NumPy's warnings.
    r"\d+( samples failed)": r"COUNT\1",
    r"^(explored samples:) \d+ checked.*": r"\1 COUNT checked",
}


def blocks(page, language):
    found = FENCE.findall(PAGES[page].read_text("utf-8"))
    return [code for name, code in found if name == language]


def prose(path):
    return FENCE.sub("", path.read_text("utf-8"))


def write_examples(project, request, page):
    """A page's blocks make one test file, but for those that name another in their first line."""
    files = {"conftest": "", "test_page": ""}
    for block in blocks(page, "python"):
        files["conftest" if block.startswith("# conftest.py") else "test_page"] += block
        for framework in re.findall(r"\b(?:paddle|torch|jax|onnxruntime)\b", block):
            request.getfixturevalue(framework)
    names = re.findall(r"^(?:def|class) (\w+)", files["test_page"], re.M)
    assert len(names) == len(set(names)), "an example would hide an earlier one of its name"
    project.pytester.makepyfile(**files)
    for block in blocks(page, "c"):
        (project.path / block.split()[1]).write_text(block)
    for command in (block for block in blocks(page, "sh") if block.startswith("cc ")):
        if not shutil.which("cc"):
            pytest.skip("a C compiler (cc) is not installed")
        subprocess.run(command.split(), check=True)


def save_a_failure(project):
    wrong = """
        @op_case(np.sin, ref=np.tanh, dtypes="float16", places="cpu")
        def test_tanh(op, gen): op.check(gen(9))
        """
    assert project.write(wrong, "wrong").run("wrong.py", "--op-save-failures=failures").code == 1


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page not in RUN_ELSEWHERE]
)
def test_examples_run(project, request, page):
    if "load_failure(" in "".join(blocks(page, "python")):
        save_a_failure(project)
    write_examples(project, request, page)
    run = project.run("--op-place=cpu")
    assert set(run.outcomes.values()) == {"passed"}, run.text
    assert any(" verified " in line for line in run.summary[1:-1])


def comparable(output):
    """With runs of spaces folded, and placeholders for what varies."""
    text = "".join(" ".join(line.split()) + "\n" for line in output.splitlines())
    for pattern, placeholder in VARYING.items():
        text = re.sub(pattern, placeholder, text, flags=re.M)
    return text


def assert_shown(shown, real):
    """A line of three dots stands for any lines."""
    parts = re.split(r"^\.\.\.\n", comparable(shown), flags=re.M)
    assert re.fullmatch(r"(?:.*\n)*".join(map(re.escape, parts)), comparable(real)), real


def apply_diff(folder, diff):
    old, new = (
        "".join(line[1:] for line in diff.splitlines(True) if line[0] != other) for other in "+-"
    )
    [path] = (path for path in folder.glob("*.py") if old in path.read_text())
    path.write_text(path.read_text().replace(old, new))


def test_each_step_of_get_started_prints_what_the_page_shows(project, monkeypatch):
    # Loaded without `-p`, as after an install. That flag would show in the rerun command.
    monkeypatch.setenv("PYTEST_PLUGINS", "no_accelerators,pytest_opverify")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    install, *steps = FENCE.findall(PAGES["get-started.md"].read_text("utf-8"))
    assert install == ("sh", "pip install .\n")
    runs = []
    for language, code in steps:
        if language == "python":
            (project.path / code.split()[1]).write_text(code)
        elif language == "diff":
            apply_diff(project.path, code)
        elif language == "sh":
            program, *arguments = shlex.split(code)
            assert program == "pytest"
            runs.append(project.pytester.runpytest_inprocess(*arguments))
        else:
            assert_shown(code, runs[-1].stdout.str())
    assert [run.ret for run in runs] == [0, 1, 1, 0]
    assert blocks("get-started.md", "sh")[3].strip() in runs[1].outlines  # The rerun command.


@pytest.mark.usefixtures("torch")
def test_a_wrong_fake_shows_in_both_modes_and_no_cache_hides_an_edit(project):
    example = blocks("own-kernels.md", "python")[0]

    def eager_and_compiled(old, new):
        assert old in example
        run = project.write(example.replace(old, new)).run("--op-place=cpu")
        return " ".join(run.outcomes.values())

    assert eager_and_compiled("", "") == "passed passed"
    assert eager_and_compiled("torch.empty_like(x)", "x.new_empty(11, 3)") == "failed failed"
    assert eager_and_compiled("3 * ctx", "2 * ctx") == "failed failed"


# It differs from NumPy in each way that the page's spellings make up for.
ACME_OPERATORS = """
def flushed(x):
    return np.where(abs(x) < np.finfo(x.dtype).tiny, 0, x)

Acme.operator = lambda self, name: {
    "sigmoid": lambda x: Box(1 / (1 + np.exp(-x.data)), x.kind),
    "reverse": lambda x, dims: Box(np.flip(x.data, dims), x.kind),
    "sqrt": lambda x: Box(np.sqrt(flushed(x.data)), x.kind),
    "kron": lambda x, y: 1 / 0,
}.get(name)
"""


def test_the_spellings_of_the_catalog_page_serve_a_backend(project):
    project.conftest(ACME_OPERATORS + "".join(blocks("catalog.md", "python")), acme=True)
    flags = "--op-backend=acme --op-place=npu --op-dtype=float64 --op-name=expit,flip,sqrt,kron"
    run = project.spawn("--pyargs", "pytest_opverify.catalog", *flags.split())
    assert run.code == 0, run.text
    assert {row.split()[0] for row, result in run.rows.items() if "verified" in result} == {
        "expit",
        "flip",
        "sqrt",
    }
    assert "documented difference: sqrt (no subnormals; see ISA 4.2)" in run.summary


@pytest.mark.parametrize("recipe", blocks("ci.md", "yaml"), ids=["GitHub", "GitLab"])
def test_the_commands_of_each_ci_recipe_run_for_two_nights(project, monkeypatch, recipe):
    pytest.importorskip("pytest_split")
    pytest.importorskip("scipy")
    card = "import os\nAcme.device_name = lambda self, place: os.environ['CARD']\n"
    project.without_frameworks(
        card + ACME_OPERATORS + "".join(blocks("catalog.md", "python")), acme=True
    )
    project.ini("addopts = -ppytest_opverify -pxdist.plugin -ppytest_split.plugin")
    monkeypatch.setenv("PYTEST_ADDOPTS", "--op-backend=acme --op-name=flip,tan")
    Path("known.toml").touch()
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    shard = " ".join(re.search(r"pytest --pyargs.*\n.*", recipe)[0].split())
    merge = re.search(r"if \[ -f.*\n.*\n.*", recipe)[0]
    for card, group in itertools.product(("a1", "b2"), "12"):
        subprocess.run(
            ["sh", "-ec", shard], env=os.environ | {"CARD": card, "SHARD": group}, check=True
        )
    subprocess.run(["sh", "-ec", merge], check=True)
    assert "| flip | float32 | supported | supported |" in Path("out/ops.md").read_text()
    baseline = Path("last.json").read_text()
    Path("reports/b2-1.json").unlink()
    assert subprocess.run(["sh", "-ec", merge]).returncode == 1
    assert "shard 1 of 2 is missing for b2" in Path("out/junit.xml").read_text()
    assert Path("last.json").read_text() == baseline


@pytest.mark.parametrize("page", [page for page in PAGES if page != "defects.md"])
def test_no_python_block_escapes_the_run(page):
    assert not blocks(page, "py") and not blocks(page, "")


def anchors(path):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda p: p.name)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub("`[^`\n]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_flags_of_the_commands_exist(project):
    flag = re.compile(r"--op-[\w-]+")
    used = flag.findall("".join(block for page in PAGES for block in blocks(page, "sh")))
    known = re.findall(rf"^  ({flag.pattern})", project.run("--help").text, re.M)
    assert used and set(used) <= set(known)


def test_the_readme_shows_the_first_example_and_its_real_output(project):
    source = (ROOT / "examples/test_first.py").read_text("utf-8")
    assert source.split('"""')[2].split() == blocks("README.md", "python")[0].split()
    (project.path / "test_first.py").write_text(source)
    run = project.without_frameworks().spawn()
    shown = type(run)(0, blocks("README.md", "text")[1] + "=")
    assert len(shown.summary) > 3 and shown.summary == run.summary


@pytest.mark.usefixtures("torch")
def test_the_readme_records_and_replays_a_model(project):
    pytest.importorskip("scipy")
    shutil.copy(ROOT / "examples/record_model.py", project.path)
    _, recording, replay = re.search(r"\((.*)\)", blocks("README.md", "sh")[1])[1].split(" && ")
    assert project.pytester.run(sys.executable, recording.split()[1]).ret == 0
    run = project.run(*shlex.split(replay, comments=True)[1:])
    # The processor and the version of torch change these.
    shown = re.sub(
        r"\\\(\w.*?\\\)(?=:)|\d+(?=\\ (calls|of|distinct))",
        ".+",
        re.escape(blocks("README.md", "text")[0].strip()),
    )
    assert run.code == 0 and re.fullmatch(shown, run.summary[-2]), run.text


def test_the_line_on_the_page_of_replays_is_a_call(project, torch):
    head = '{"format": "pytest-opverify recording", "version": 1}\n'
    (project.path / "a.jsonl").write_text(head + blocks("replay.md", "json")[0])
    assert "100% of 24 calls verified" in project.run("--op-replay=a.jsonl", "--op-place=cpu").text
