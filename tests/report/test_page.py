"""The HTML report, in a real browser."""

import json
import os
import shutil
from pathlib import Path
from urllib.parse import quote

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

CARDS = """
import os
Acme.operator_dtypes = lambda self, op, place: ["float32", "int8"]
Acme.device_name = lambda self, place: os.environ["CARD"]
"""
CARD_SUITE = """
import os

@op_case("twice", ref=lambda x: 2 * x, backends="acme", places="npu")
@pytest.mark.parametrize("name", ["a", "b"])
def test_it(op, gen, dtype, name):
    is_wrong = (os.environ["CARD"], dtype, name) == ("Z2", "int8", "b")
    op.check(gen(3), expect=np.full(3, 99) if is_wrong else None)
"""
PHONE = {"width": 390, "height": 700}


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

    def visit(path, address=""):
        opened.append(Path(path).resolve().as_uri())
        page.goto("about:blank")
        page.goto(opened[-1] + address)
        return page

    def again():
        opened.append(opened[-1])
        page.reload()

    visit.again = again
    yield visit
    context.close()
    assert events == opened


@pytest.fixture
def page(project, visit):
    project.conftest(acme=True).write(SUITE).run("--op-report=r.html", "--op-report=r.json")
    return visit("r.html")


@pytest.fixture
def cards(project, monkeypatch):
    """The reports of two cards. One case fails, on the second."""
    project.conftest(CARDS, acme=True).write(CARD_SUITE)
    for card in ("Z1", "Z2"):
        monkeypatch.setenv("CARD", card)
        project.run(f"--op-report={card}.json")
    return [project.report(f"{card}.json") for card in ("Z1", "Z2")]


@pytest.fixture
def show(tmp_path, visit):
    """Merges reports, and opens the page."""

    def files(name, reports):
        for number, report in enumerate(reports):
            (path := tmp_path / f"{name}{number}.json").write_text(json.dumps(report))
            yield str(path)

    def show(*reports, since=(), address=""):
        flags = [f"--since={path}" for path in files("old", since)]
        assert main(["report", *files("new", reports), *flags, f"-o{tmp_path}/r.html"]) in (0, 1)
        return visit(tmp_path / "r.html", address)

    return show


def edited(report, **changes):
    """By the end of a case's id: new values, or None to drop the case."""
    pairs = [
        (case, changes.get(case["id"].removesuffix("]").split("npu-")[1].replace("-", "_"), {}))
        for case in report["cases"]
    ]
    return report | {"cases": [case | change for case, change in pairs if change is not None]}


def listed(page):
    return [text.replace("test_it.py::test_it", " ") for text in texts(page, ".case summary")]


def facts(page):
    return dict(zip(*(texts(page, f".case[open] {tag}") for tag in ("dt", "dd")), strict=True))


def shows(page, selector, text):
    """Waits, since Back and Forward redraw a moment later."""
    page.locator(selector).get_by_text(text, exact=True).wait_for()


def is_in_sight(page, selector):
    box = page.locator(selector).bounding_box()
    return box["y"] >= 0 and box["y"] + box["height"] <= page.viewport_size["height"]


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
    shows(page, "#cases", "Copied.")
    assert page.evaluate("navigator.clipboard.readText()") == case["rerun"]
    pixels = page.eval_on_selector(
        "canvas", "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]"
    )
    assert [alpha > 0 for alpha in pixels[3::4]] == ([False] * 6 + [True] * 2) * 3
    assert "shape (3, 8): 6 wrong" in page.text_content("figcaption")


def test_filters(page):
    def operators():
        return texts(page, "tbody .name")

    page.select_option("#order", "by name")
    assert operators() == ["close", "tail", "twice"]
    click(page, "4 verified")
    assert operators() == ["close", "twice"]
    page.select_option("#dtype", "int8")
    assert [title for title, *_ in cells(page)] == ["twice on acme npu int8: 1 verified"]
    page.select_option("#backend", "numpy")
    assert "The filters hide every case" in page.text_content("#view")
    for name in ("#dtype", "#backend"):
        page.select_option(name, "")
    click(page, "4 verified")
    search(page, "DIFFERS 6", "1 operator")
    assert operators() == ["tail"]


def test_coverage(page):
    click(page, "Coverage")
    page.select_option("#backend", "acme")
    assert texts(page, ".totals td") == ["acme npu", "50%", " 2 of 4", "none declared"]
    page.select_option("#standing", "never verified")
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
    assert texts(page, ".changes td") == ["broke", "verified", "timed out", "Acme A1", case["id"]]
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
    page.locator("#view td button").click()
    visit.again()
    assert texts(page, "#cases h2") == [f"f{text} on numpy cpu int8"]
    click(page, "Support")
    assert texts(page, "tbody .name") == [f"f{text}"]
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2


def test_a_run_without_cases(project, visit):
    project.write("def test_plain(): pass").run("--op-report=r.html")
    page = visit("r.html")
    assert texts(page, "#totals button") == ["0 verified"]
    assert "Nothing was verified" in page.text_content("#verdict .alert")
    assert texts(page, ".none") == ["This report has no case."] * 2
    click(page, "Support")
    assert "No case has tried an operator" in page.text_content("#view")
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
    search(page, "", "1 to 200 of 2,500 operators")
    click(page, "Support")
    assert texts(page, "#view .pager span") == ["1 to 200 of 12,500 rows"]
    assert page.locator("*").count() < 10_000
    page.locator("#view").get_by_role("button", name="Next").click()
    page.locator("#view td button").first.click()
    visit.again()
    assert texts(page, "#view .pager span") == ["201 to 400 of 12,500 rows"]
    assert texts(page, "#cases bdi") == ["test[800]"]


def test_each_card_has_its_own_cells_and_cases(cards, show):
    page = show(*cards)
    assert texts(page, "thead .model") == ["Z1", "Z2"]
    assert listed(page)[0] == "failed [acme-npu-int8-b] on Z2"
    for tab in ("Matrix", "Support", "Coverage"):
        click(page, tab)
        click(page, "twice on acme npu (Z1) int8")
        assert listed(page) == [f"verified [acme-npu-int8-{name}] on Z1" for name in "ab"]
        click(page, "twice on acme npu (Z2) int8")
        assert [text[:6] + text[-6:] for text in listed(page)] == ["failed on Z2", "verifi on Z2"]
    assert texts(page, ".totals td:nth-child(-n+2)") == [
        *("acme npu (Z1)", "50%", "acme npu (Z2)", "25%")
    ]
    page.select_option("#device", "Z1")
    for tab in ("Matrix", "Support", "Coverage"):
        click(page, tab)
        assert cells(page) and all("(Z1)" in title for title, *_ in cells(page))
        assert len(listed(page)) == 4


def test_one_card_needs_no_name_and_no_filter(cards, show):
    page = show(cards[0])
    assert not texts(page, ".model, .card") and page.is_hidden("#device")


def test_the_support_table(cards, show):
    whole = {"aspects": {"forward": "supported", "edge cases": "supported"}, "ulp": 1.5}
    slope = {"outcome": "failed", "aspects": {"forward": "supported", "gradient": "wrong"}}
    lacking = {"outcome": "not implemented", "aspects": {}, "ulp": None}
    page = show(
        edited(cards[0], float32_a=whole, float32_b=slope),
        edited(cards[1], float32_a=lacking, float32_b=lacking),
        address="#view=Support",
    )
    assert [text for *_, text in cells(page)] == ["✓··", "½··", "✓✓\u00d71.5", "n··"]
    assert cells(page)[2][0] == (
        "twice on acme npu (Z1) float32: "
        "forward supported, edge cases supported, gradient wrong, 1.5 ulp"
    )
    assert "½partial: " in page.text_content(".legend")
    page.select_option("#support", "partial")
    assert texts(page, "tbody .where") == ["int8"]
    page.select_option("#device", "Z1")
    assert "The filters hide every row" in page.text_content("#view")
    click(page, "Clear the filters")
    page.select_option("#dtype", "int8")
    assert texts(page, "tbody .where") == ["int8"]
    page.select_option("#dtype", "")
    search(page, "not implemented", "1 row")
    assert [text for *_, text in cells(page)] == ["n··"]


def test_a_registry_without_dtypes(cards, show):
    cards[1]["coverage"][0]["kernels"] = {"twice": {"any": "never"}, "skewed": {"any": "never"}}
    page = show(cards[1], address="#view=Coverage")
    assert texts(page, "#dtype option") == ["every dtype", "int8", "float32"]
    assert "never verified: " in page.text_content(".legend")
    click(page, "twice on acme npu any: failing")
    assert len(listed(page)) == 4
    page.select_option("#dtype", "int8")
    click(page, "skewed on acme npu any: never verified")
    assert texts(page, "#cases .none") == ["No case has verified this kernel."]


@pytest.mark.parametrize("tab", ["Matrix", "Support", "Coverage"])
def test_a_search_finds_an_outcome_or_a_device(cards, show, tab):
    page = show(edited(cards[0], int8_a={"outcome": "crashed"}), cards[1], address=f"#view={tab}")
    for text, card, count in (("crashed", "Z1", "1 case"), ("z2", "Z2", "4 cases")):
        page.get_by_label("search").fill(text)
        shows(page, "#cases", count)
        assert cells(page) and all(f"({card})" in title for title, *_ in cells(page))
    page.get_by_label("search").fill("nothing of the kind")
    page.locator("#cases").get_by_role("button", name="Clear the filters").click()
    assert page.input_value("#search") == "" and len(listed(page)) == 8


def test_the_address_holds_what_was_chosen(cards, show, visit):
    def chosen():
        values = [page.input_value(f"#{name}") for name in ("search", "device", "support")]
        marks = texts(page, "[aria-pressed=true], #cases h2, .case[open] bdi")
        return values, marks, page.get_attribute("#view [aria-current]", "value")

    page = show(*cards)
    click(page, "Support")
    page.select_option("#device", "Z2")
    page.select_option("#support", "partial")
    click(page, "7 verified")
    search(page, "twice", "1 row")
    page.wait_for_url("**search=twice*")
    click(page, "twice on acme npu (Z2) int8")
    for number in (0, 1):
        page.locator(".case summary").nth(number).click()
    before = chosen()
    assert before[1][-1].endswith("int8-a]")
    visit.again()
    assert chosen() == before
    page.go_back()
    shows(page, ".case[open]", "failed")
    page.go_back()
    shows(page, "#cases", "Cases, worst first")
    page.go_forward()
    page.go_forward()
    shows(page, ".case[open]", "verified")
    assert chosen() == before
    visit(page.url.removeprefix("file://").partition("#")[0], "#" + page.url.partition("#")[2])
    assert chosen() == before


def test_typing_makes_one_entry_in_the_history(cards, show):
    page = show(*cards)
    entries = page.evaluate("history.length")
    for letters in ("z", "z2", "z2 f"):
        page.get_by_label("search").fill(letters)
        page.wait_for_url(f"**search={letters.replace(' ', '+')}")
    assert page.evaluate("history.length") == entries + 1
    page.go_back()
    shows(page, "#cases", "8 cases")
    assert page.input_value("#search") == ""


def test_a_stale_or_malformed_address_is_ignored(cards, show):
    page, text = show(*cards), "<img src=x onerror=alert(1)>"
    names = ("view", "outcomes", "device", "dtype", "order", "support", "cell", "case")
    for value in (text, "__proto__", "constructor"):
        address = "&".join(f"{name}={quote(value)}" for name in names)
        show(*cards, address=f"#{address}")
        assert page.text_content("#ignored").count(value) == len(names)
        assert len(cells(page)) == 4 and len(listed(page)) == 8 and not page.locator("img").count()
    for address in ("#%", "#=&&=%E0%A4%A", "#view=Changes&cell=x", "#view=Coverage&cell=twice"):
        assert len(listed(show(*cards, address=address))) == 8
    click(page, "Matrix")
    assert page.text_content("#ignored") == ""


def test_the_verdict(cards, show):
    good, run = cards[0], cards[0]["runs"][0]

    def verdict(*reports, **options):
        page = show(*reports, **options)
        return page.get_attribute("#verdict > div", "class"), page.text_content("#verdict")

    assert verdict(good) == ("green", "Passed: 4 of 4 cases verified.")
    assert verdict(*cards)[1].startswith("Failed: 1 case failed on Z2")
    tone, text = verdict(good | {"runs": [run | {"exit_status": 3}]})
    assert tone == "alert" and "had an internal error" in text
    tone, text = verdict(good | {"runs": [run | {"shard": [1, 2]}]}, since=[good])
    assert tone == "alert" and text.lower().count("shard 2 of 2 is missing") == 1
    tone, text = verdict(edited(good, int8_a={"outcome": "skipped"}), since=[good])
    assert tone == "alert" and text.startswith("Worse than") and "1 no longer verified" in text
    tone, text = verdict(good, since=[good])
    assert tone == "green" and "no case changed" in text


def test_the_changes(cards, show):
    old = [edited(cards[0], int8_a={"outcome": "failed"}), edited(cards[1], int8_b=None)]
    old[0]["runs"] = [old[0]["runs"][0] | {"host": "monday", "seed": 7}]
    new = edited(cards[0], float32_a={"outcome": "not implemented"}, float32_b=None)
    page = show(new, cards[1], since=old, address="#view=Changes")

    def found(text, pager):
        search(page, text, pager)
        return texts(page, ".changes td:first-child")

    assert all(text in page.text_content(".earlier") for text in ("on monday", "seed: 0, 7 -> 0"))
    regressions = ["no longer implemented", "no longer verified"]
    assert texts(page, ".changes tbody :is(th, td:first-child)") == [
        *("Regressions", *regressions, "Other changes", "new and failing", "fixed")
    ]
    click(page, "int8-b")
    assert listed(page) == ["failed [acme-npu-int8-b] on Z2"]
    click(page, "float32-b")
    assert "This case is gone" in page.text_content("#cases") and not listed(page)
    assert found("z2", "1 change") == ["new and failing"]
    assert found("failed", "2 changes") == ["new and failing", "fixed"]
    assert found("no longer verified", "1 change") == ["no longer verified"]
    assert found("twice float32", "2 changes") == regressions
    assert found("fixed", "1 change") and listed(page) == ["verified [acme-npu-int8-a] on Z1"]
    page.select_option("#device", "Z2")
    assert "The filters hide every change" in page.text_content("#view")


def test_no_changes_and_a_card_that_is_gone(cards, show):
    page = show(*cards, since=cards, address="#view=Changes")
    assert texts(page, ".none") == ["No case changed since the earlier run."] * 2
    show(cards[0], since=cards, address="#view=Changes&device=Z2")
    assert "no results from Z2" in page.text_content(".earlier")
    assert texts(page, ".none") == ["The cases of these changes are gone."]


@pytest.mark.parametrize("outcome", ["failed", "xfailed", "flaky", "crashed", "verified"])
def test_the_details_of_a_case(cards, show, outcome):
    case = {"outcome": outcome, "share": 0, "ulp": 2.5, "scaled_ulp": 0, "seconds": 0.012345}
    case |= {"faults": [["", "values"], ["nan", "crash"]], "tries": [[0, 1, 3], [0, 3, 5]]}
    report = edited(cards[0], int8_a=case, int8_b=None, float32_a=None, float32_b=None)
    found = facts(show(report))
    assert ("tolerance" in found) == (outcome == "verified")
    assert "2.5 ulp; 0 ulp of the output's largest value" in found.values()
    assert (found["duration"], found["tries"]) == ("0.0123 s", "failed 4 of 8")
    assert found["kind of error"] == "values, crash (nan)"


@pytest.mark.parametrize("tab", ["Matrix", "Support", "Coverage", "Changes"])
def test_on_a_phone_the_keyboard_leads_to_the_cases_and_back(cards, show, tab):
    cards[1]["devices"][0]["name"] = "Z2_" * 30
    long = {"id": "x" * 200, "operator": "y" * 200, "message": "z" * 200, "rerun": "w" * 200}
    page = show(edited(cards[0], int8_a=long), cards[1], since=cards[:1])
    page.set_viewport_size(PHONE)
    click(page, tab)
    cell = page.locator("#view td button").first
    for way_back in (["Tab", "Enter"], ["Escape"]):
        cell.press("Enter")
        assert page.locator("#cases h2:focus").count() and is_in_sight(page, "#cases h2")
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        for key in way_back:
            page.keyboard.press(key)
        assert is_in_sight(page, "#view [aria-current]:focus")


@pytest.mark.parametrize("clipboard", ["undefined", "{writeText: () => Promise.reject()}"])
def test_copy_says_when_it_could_not(page, clipboard):
    page.evaluate(f"void Object.defineProperty(navigator, 'clipboard', {{value: {clipboard}}})")
    click(page, "Copy")
    page.get_by_role("status").get_by_text("Not copied").wait_for()
    assert page.evaluate("getSelection().toString()").strip() == page.text_content(".rerun")


def replayed(report, recording="step.jsonl", **changes):
    fields = {"recording": recording, "calls": 10, "recorded": 50}
    return edited(report | {"cases": [case | fields for case in report["cases"]]}, **changes)


def test_a_recording_has_its_share_and_its_operators_lead_to_their_cases(cards, show):
    text = "<img src=x onerror=alert(1)>"
    skipped = {"outcome": "skipped", "reason": text, "operator": text, "calls": 1}
    page = show(replayed(cards[0], text), replayed(cards[1], text, int8_a=skipped))
    assert texts(page, "#tabs button") == ["Recordings", "Matrix", "Support", "Coverage"]
    assert texts(page, ".answers td") == [
        *(f"{text} on acme npu (Z1)", " 80%", "40 of 50", "4 of 4", "10 calls"),
        *(f"{text} on acme npu (Z2)", " 40%", "20 of 50", "2 of 4", "19 calls"),
    ]
    assert texts(page, ".answer dt") == ["wrong", "no verdict"]
    assert texts(page, ".answer dd > *") == ["twice (10 of 30 calls)", text, f"{text} (1 call)"]
    page.locator(".answer button").first.click()
    assert listed(page) == ["failed [acme-npu-int8-b] on Z2"]
    assert facts(page)["recording"] == f"{text}, 10 calls"
    page.locator(".answer button").last.click()
    page.go_back()
    shows(page, ".case summary", "failed")
    search(page, "failed", "1 item")
    page.get_by_label("device", exact=True).select_option("Z1")
    assert len(texts(page, ".answers td")) == 5 and not texts(page, ".answer")


def test_recordings_are_a_later_tab_beside_other_cases(cards, show):
    assert "Recordings" not in texts(show(cards[0]), "#tabs button")
    moved = {"redirect": "cpu", "outcome": "redirected"}
    page = show(replayed(cards[0], int8_a={"recording": ""}, int8_b=moved))
    assert texts(page, "#tabs button") == ["Matrix", "Support", "Coverage", "Recordings"]
    click(page, "Recordings")
    assert texts(page, ".answers .badge") == ["redirected, so never verified"]
