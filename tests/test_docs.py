"""The Python examples of the README and the manual run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCKS = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.usefixtures("paddle")
@pytest.mark.parametrize("page", BLOCKS)
def test_examples_run(project, request, page):
    for framework in ("torch", "jax", "onnxruntime") if page == "frameworks.md" else ():
        request.getfixturevalue(framework)
    files = {"conftest": "", "test_page": ""}
    for block in BLOCKS[page]:
        files["conftest" if block.startswith("# conftest.py") else "test_page"] += block
    project.pytester.makepyfile(**files)
    run = project.run("--op-place=cpu")
    assert set(run.outcomes.values()) == {"passed"}, run.text
    assert any(" verified " in line for line in run.summary[1:-1])
