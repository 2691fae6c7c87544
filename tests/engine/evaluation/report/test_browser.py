"""The report as a person uses it, in headless Chromium."""

import shutil

import pytest

from branchwise.engine import Greedy
from branchwise.engine.evaluation.report import Source, sample, write_report
from support.reports import HOSTILE, SHOWN, read_rows, rewrite, searched

playwright = pytest.importorskip("playwright.sync_api")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    beams = [searched(folder / str(n), budget=100 * n, strategy="beam", flops=6e10 * n) for n in (1, 2, 4)]
    return [searched(folder / "greedy", Greedy(), flops=6e9), *beams]


@pytest.fixture
def show(tmp_path):
    """Opens a report of some runs. No page may log an error, break its policy, open a dialog or fetch anything."""
    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("Chromium is not on PATH")
    # For each test, since Playwright holds this thread's event loop, which a search needs.
    with playwright.sync_playwright() as driver:
        browser, trouble = driver.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"]), []

        def call(sources, title="A report", **options):
            write_report(path := tmp_path / "report.html", title, sources)
            page = browser.new_page(**options)
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda what: trouble.append(str(what)))
            page.on("request", lambda sent: sent.url.startswith((path.as_uri(), "blob:")) or trouble.append(sent.url))
            page.goto(path.as_uri())
            return page

        call.trouble = trouble
        yield call
        browser.close()
    assert trouble == []


@pytest.fixture
def beam(runs, tmp_path):
    """A copy, for a test to change."""
    return Source.read(shutil.copytree(runs[-1].folder, tmp_path / "beam"), "beam")


def test_the_plot_has_a_log_axis_a_lone_point_a_tooltip_and_a_legend_that_hides(show, runs):
    page = show(runs)
    points = page.locator(".point")
    _, one, two, four = (point.bounding_box()["x"] for point in points.all())
    assert two - one == pytest.approx(four - two, abs=1)
    assert two - one > 50
    assert [page.locator(f"#chart {part}").count() for part in (".curve", ".interval")] == [1, 4]
    points.first.hover()
    assert page.inner_text("#tip").splitlines() == [
        "greedy",
        "50.0% (18.8% to 81.2%)",
        "1 GFLOP a problem",
        "budget 400",
    ]
    points.last.focus()
    assert "40 GFLOP" in page.inner_text("#tip")
    page.get_by_role("button", name="beam").press("Enter")
    assert points.count() == 1
    assert page.locator("#difficulty tbody tr").first.inner_text().count("%") == 2


def test_the_explorer_filters_and_stays_on_its_problem_across_runs(show, runs):
    page = show(runs)
    nodes = read_rows(runs[-1].folder / "trees.jsonl")[0]["nodes"]
    assert page.locator(".step").count() == len(nodes) + 1
    assert page.locator(".step.pruned").count() == sum(node["pruned"] for node in nodes) > 0
    assert page.locator(".step.chosen .text").all_inner_texts()[1:] == ["add them", "so 7"]
    assert all(words in page.inner_text("#detail") for words in ("0.900", "The model ended its text", "of them shared"))
    page.select_option("#verdict", label="wrong")
    assert page.locator("#problem option").all_inner_texts() == [f"✗ p{n}: question {n}" for n in (1, 3, 5)]
    page.select_option("#problem", index=1)
    page.select_option("#run", index=0)
    assert (page.inner_text("#question"), page.locator(".step").count()) == ("question 3", 3)


def test_the_pages_on_the_steps_add_up_to_those_of_the_tree(show, runs):
    page = show(runs)
    drawn = page.locator("#tree .pages").evaluate_all(
        "all => all.map(e => +e.textContent.slice(1) || e.children.length)"
    )
    assert f"{sum(drawn)} pages;" in page.inner_text("#outcome")


def test_the_keyboard_enters_the_tree_once_and_walks_it(show, runs):
    page = show(runs)
    page.focus("#problem")
    visited = []
    for key in ("Tab", "ArrowLeft", "Home", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
        visited.append(page.inner_text(".step:focus .text").splitlines()[0])
    assert visited == ["so 7", "add them", "Prompt", "add them", "so 7"]
    page.keyboard.press("ArrowDown")
    assert "On the chosen path" not in page.inner_text("#detail")
    page.keyboard.press("Tab")
    assert page.locator(".step:focus").count() == 0


def test_hostile_text_stays_text_everywhere(show, beam):
    texts = dict.fromkeys(("question", "answer", "predicted", "error"), HOSTILE)
    rewrite(beam.folder / "predictions.jsonl", lambda row: texts | {"id": row["id"] + HOSTILE})
    rewrite(
        beam.folder / "trees.jsonl",
        lambda row: {"id": row["id"] + HOSTILE, "nodes": [node | {"text": HOSTILE} for node in row["nodes"]]},
    )
    summary = beam.evaluation.summary
    levels = {HOSTILE[:40]: summary["by_difficulty"]["level 0"]}
    page = show(
        [Source.unpublished(beam.folder, HOSTILE, summary | {"strategy": HOSTILE, "by_difficulty": levels})], HOSTILE
    )
    page.locator(".point").focus()
    for place in (
        "title",
        "h1",
        "#legend",
        "#tip b",
        "tbody th bdi",
        "#question",
        ".step:not(.root) .text",
        "#detail .text",
    ):
        assert page.locator(place).first.text_content() == SHOWN, place
    assert page.text_content("#outcome").count(SHOWN) == 3
    assert page.get_attribute("tbody th", "title") == SHOWN
    assert page.locator("#difficulty thead bdi").text_content() == HOSTILE[:40]
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_the_policy_runs_no_script_but_its_own(show, runs):
    page = show(runs)
    with page.expect_console_message():
        page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))")
    assert page.evaluate("window.ran") is None
    assert "Content Security Policy" in show.trouble.pop()


def test_it_works_as_mlflow_frames_it(show, runs, tmp_path):
    """MLflow's artifact viewer puts a blob in a frame that may run scripts, and has no origin."""
    page = show(runs)
    page.goto("about:blank")
    page.evaluate(
        """text => document.body.append(Object.assign(document.createElement("iframe"), {
            sandbox: "allow-scripts", width: 900, height: 600,
            src: URL.createObjectURL(new Blob([text], {type: "text/html"}))
        }))""",
        (tmp_path / "report.html").read_text(),
    )
    frame = page.frame_locator("iframe")
    frame.locator("#verdict").select_option(label="wrong")
    assert (frame.locator("#question").inner_text(), frame.locator(".point").count()) == ("question 1", 4)


def test_it_follows_the_colour_scheme_and_fits_a_phone(show, runs):
    grounds = []
    for scheme in ("light", "dark"):
        page = show(runs, color_scheme=scheme, viewport={"width": 380, "height": 700})
        grounds.append(page.evaluate("+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"))
        assert page.evaluate("document.documentElement.scrollWidth") == 380
    assert grounds[0] > 200 > 50 > grounds[1]


@pytest.mark.parametrize("width", [380, 1200])
def test_no_label_wraps_inside_a_word(show, tmp_path, width):
    models = "HuggingFaceTB/SmolLM2-360M-Instruct", "allenai/OLMo-2-0425-1B-Instruct"
    runs = [searched(tmp_path / str(n), setup={"model.name": name}, flops=6e9) for n, name in enumerate(models)]
    title = "sweep of 4, smollm2-360m, olmo-2-0425-1b, granite-3.1-1b-a400m, smollm3-3b on gsm8k"
    page = show(runs, title, viewport={"width": width, "height": 900})
    page.locator(".point").first.focus()
    lines = page.locator("h1, #legend, #tip, #results th").evaluate_all(
        """all => all.flatMap(element => {
            const found = [], texts = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), range = new Range();
            while (texts.nextNode()) for (const word of texts.currentNode.data.matchAll(/[^\\s=/]+/g)) {
                range.setStart(texts.currentNode, word.index);
                range.setEnd(texts.currentNode, word.index + word[0].length);
                found.push([word[0], range.getClientRects().length]);
            }
            return found;
        })"""
    )
    assert ["SmolLM2-360M-Instruct", 1] in lines
    assert [word for word, count in lines if count > 1] == []
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_it_says_what_it_left_out(show, beam, monkeypatch):
    monkeypatch.setattr(sample, "MAX_PROBLEMS", 1)
    monkeypatch.setattr(sample, "MAX_STEPS", 2)
    page, steps = show([beam]), len(read_rows(beam.folder / "trees.jsonl")[0]["nodes"])
    assert f"{steps - 2} steps left out" in page.inner_text("#outcome")
    page.select_option("#verdict", label="wrong")
    assert page.inner_text("#sampled").endswith("1 of this run's 6 problems. None of them matches.")
    assert page.is_hidden("#search")


def test_a_run_whose_problems_were_all_too_long_still_has_a_report(show, beam):
    rewrite(beam.folder / "predictions.jsonl", lambda row: {"chosen": [], "prompt_tokens": 0, "error": "Too long."})
    rewrite(beam.folder / "trees.jsonl", lambda row: {"nodes": []})
    page = show([Source.unpublished(beam.folder, "none", beam.evaluation.summary | {"flops": 0})])
    assert page.inner_text("#chart") == "There is nothing to plot."
    assert "Too long." in page.inner_text("#outcome")


def test_latency_is_charted_for_the_runs_that_were_not_replayed(show, tmp_path):
    timed = {"latency_p50": 1, "latency_p90": 2, "latency_p99": 3, "concurrency": 8}
    page = show([searched(tmp_path / str(n), budget=100 + n, **timed, reused_problems=n) for n in (0, 1)])
    page.select_option("#cost", "latency")
    assert (page.locator("#chart .point").count(), "p90, at concurrency 8" in page.text_content("#chart")) == (1, True)
    assert page.inner_text("#results table").count("replayed") == 1


def test_it_opens_on_a_tree_that_branches_and_marks_its_leaves(show, runs):
    page = show(runs[::-1])
    assert page.input_value("#run") == "2"
    marks = page.locator("#tree .facts b").all_inner_texts()
    assert (len(marks) > 1, set(marks) <= {"✓ right", "✗ wrong"}) == (True, True)
    right = "✓ right" in page.inner_text("#outcome")
    assert page.inner_text("#tree .chosen .facts b") == ("✓ right" if right else "✗ wrong")
