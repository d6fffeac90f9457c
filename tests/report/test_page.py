"""The HTML report, in a real browser."""

import json
import os
import shutil
from pathlib import Path

import pytest

from pytest_opverify.__main__ import main

STORED = Path(__file__).parent / "stored" / "report-1.json"
QUIET = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]

SUITE = """
from conftest import Acme

Acme.operator_dtypes = lambda self, op, place: ["float32", "int8"]

def tail(x):
    out = -x
    out[:, -2:] = 50
    return out

@op_case(tail, ref=np.negative, places="cpu", dtypes="float32")
def test_tail(op, gen): op.check(gen((3, 8)))

@op_case(lambda x: x + 0.075, ref=lambda x: x, atol=0.1, places="cpu", dtypes="float32")
def test_close(op, gen): op.check(gen(4, low=5, high=9))

@op_case("twice", ref=lambda x: 2 * x, backends="acme", places="npu, xpu")
@pytest.mark.parametrize("n", [1, 2])
def test_twice(op, gen, dtype, n):
    if (n, dtype) == (2, "int8"):
        pytest.skip("not today")
    op.check(gen(3))
"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    if os.environ.get("OPVERIFY_REQUIRE_FRAMEWORKS"):
        assert program, "Chromium is not installed"
    elif not program:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a file offline. The page may load nothing else, and log nothing."""
    context = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(120_000)
    page, events, opened = context.new_page(), [], []
    page.on("request", lambda request: events.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: events.append(str(what)))

    def visit(path):
        opened.append(Path(path).resolve().as_uri())
        page.goto(opened[-1])
        return page

    yield visit
    context.close()
    assert events == opened


@pytest.fixture
def page(project, visit):
    project.conftest(acme=True).write(SUITE).run("--op-report=r.html", "--op-report=r.json")
    return visit("r.html")


def cells(page):
    return page.eval_on_selector_all(
        ".matrix td button", "all => all.map(b => [b.title, b.className, b.textContent])"
    )


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def click(page, name):
    page.get_by_role("button", name=name).click()


def search(page, text, pager):
    page.get_by_label("search").fill(text)
    page.locator("#view .pager span").get_by_text(pager, exact=True).wait_for()


def test_the_matrix_shows_the_worst_outcome_and_the_share_of_tolerance(page):
    assert cells(page) == [
        ["tail on numpy cpu float32: 1 failed", "failed", "\N{MULTIPLICATION SIGN}"],
        ["twice on acme npu int8: 1 skipped, 1 verified", "skipped", "s"],
        ["twice on acme npu float32: 2 verified", "verified step0", "0"],
        ["close on numpy cpu float32: 1 verified", "verified step2", "75"],
    ]
    colours = page.eval_on_selector_all(
        ".matrix td button", "all => all.map(b => getComputedStyle(b).backgroundColor)"
    )
    assert len(set(colours)) == 4
    assert texts(page, "#totals button") == ["4 verified", "1 failed", "1 skipped", "4 absent"]
    assert "acme xpu: 4 cases (no such card)" in page.text_content("#view .notice")
    assert "seed 0" in page.text_content("#runs") and "npu is " in page.text_content("#runs")


def test_a_failure_has_its_message_its_command_and_its_picture(page, project):
    click(page, "twice on acme npu int8")
    assert "not today" in page.text_content("#cases")
    click(page, "tail on numpy cpu float32")
    (case,) = (case for case in project.report()["cases"] if case["outcome"] == "failed")
    assert texts(page, "#cases pre") == [case["message"], case["rerun"]]
    click(page, "Copy")
    assert page.evaluate("navigator.clipboard.readText()") == case["rerun"]
    pixels = page.eval_on_selector(
        "canvas", "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]"
    )
    assert [alpha > 0 for alpha in pixels[3::4]] == ([False] * 6 + [True] * 2) * 3
    assert "shape (3, 8): 6 wrong" in page.text_content("figcaption")


def test_filters(page):
    def operators():
        return texts(page, "tbody .name")

    page.select_option("#order", "name")
    assert operators() == ["close", "tail", "twice"]
    click(page, "4 verified")
    assert operators() == ["close", "twice"]
    page.select_option("#dtype", "int8")
    assert [title for title, *_ in cells(page)] == ["twice on acme npu int8: 1 verified"]
    page.select_option("#backend", "numpy")
    assert "Nothing matches" in page.text_content("#view")
    for name in ("#dtype", "#backend"):
        page.select_option(name, "")
    click(page, "4 verified")
    search(page, "DIFFERS 6", "1 operator")
    assert operators() == ["tail"]


def test_coverage(page):
    click(page, "Coverage")
    page.select_option("#backend", "acme")
    assert texts(page, ".totals td") == ["acme npu", "50%", " 2 of 4", ""]
    page.select_option("#standing", "never")
    assert texts(page, "tbody .name") == ["skewed"]
    page.select_option("#standing", "verified")
    click(page, "twice on acme npu float32: verified")
    assert page.text_content("#cases .pager span") == "2 cases"


def test_changes_and_the_state_of_the_run(tmp_path, visit):
    new = json.loads(STORED.read_text())
    new["runs"][0] |= {"state": "killed", "seed": 2**63 + 1}
    case = next(case for case in new["cases"] if case["outcome"] == "verified")
    case |= {"outcome": "timed out", "message": "it hung"}
    (tmp_path / "r.json").write_text(json.dumps(new))
    main(["report", f"{tmp_path}/r.json", f"--since={STORED}", f"-o{tmp_path}/r.html"])
    page = visit(tmp_path / "r.html")
    assert "was killed" in page.text_content(".alert")
    assert all(text in page.text_content("#runs") for text in (str(2**63 + 1), "1 stale known"))
    click(page, "Changes")
    assert texts(page, ".changes td") == ["broke", "verified", "timed out", case["id"], "Acme A1"]
    click(page, case["id"])
    assert texts(page, ".message") == ["it hung"]


@pytest.mark.parametrize(
    "text",
    [
        "</script><img src=x onerror=alert(1)>",
        "<!--<script>",
        "$data ${x} \\ \u2028&amp;",
        "__proto__",
    ],
)
def test_text_stays_text(project, visit, text):
    project.write(
        f"""
        def kernel(x): raise AssertionError({text!r})
        kernel.__name__ = "f" + {text!r}

        @op_case(kernel, places="cpu", dtypes="int8")
        @pytest.mark.parametrize("text", [{text!r}])
        def test_it(op, gen, text): op(gen(1))
        """
    ).run("--op-report=r.html", "--op-report=r.json")
    page, (case,) = visit("r.html"), project.report()["cases"]
    assert texts(page, "tbody .name") == [f"f{text}"] == [case["operator"]]
    assert texts(page, "#cases bdi, #cases pre") == [case["id"], case["message"], case["rerun"]]
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2


def test_a_run_without_cases(project, visit):
    project.write("def test_plain(): pass").run("--op-report=r.html")
    page = visit("r.html")
    assert texts(page, "#totals button") == ["0 verified"]
    click(page, "Coverage")
    assert "No case ran" in page.text_content("#view")


def test_of_fifty_thousand_cases_a_page_is_drawn_and_any_can_be_found(tmp_path, visit):
    report = json.loads(STORED.read_text())
    failed = next(case for case in report["cases"] if case["outcome"] == "failed")
    report["cases"] = [
        failed
        | {
            "id": f"test[{n}]",
            "operator": f"op{n // 20:04}",
            "outcome": "failed" if n % 7 else "verified",
        }
        | {"place": ["cpu", "gpu", "xpu", "npu"][n % 4], "dtype": f"int{8 << n % 20 // 4}"}
        for n in range(50_000)
    ]
    (tmp_path / "r.json").write_text(json.dumps(report))
    assert main(["report", f"{tmp_path}/r.json", f"-o{tmp_path}/r.html"]) == 0
    page = visit(tmp_path / "r.html")
    assert texts(page, ".pager span") == ["1 to 200 of 2,500 operators", "1 to 50 of 50,000 cases"]
    assert page.locator("*").count() < 10_000
    page.locator("#view").get_by_role("button", name="Next").click()
    assert texts(page, "tbody .name")[0] == "op0200"
    search(page, "test[49999]", "1 operator")
    assert texts(page, "#cases bdi") == ["test[49999]"]
