"""`audit --html`, in a real Chromium with no network."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.audit.folders import SAMPLES, SECOND, WINNER, Study, contents, plain_trial, run
from tune_resume.search.journal_events import Recovered

pytestmark = pytest.mark.slow

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = "</script><img src=x onerror=document.title='ran'><!-- $data ${x} \u2028"


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def show(browser, tmp_path_factory):
    page, problems = browser.new_page(offline=True, viewport={"width": 1280, "height": 900}), []
    file = tmp_path_factory.mktemp("page") / "report.html"
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url == file.as_uri() or problems.append(request.url))

    def show(folder, *flags):
        run("audit", folder, "--html", file, *flags)
        page.goto(file.as_uri())
        return page

    yield show
    page.close()
    assert problems == []


def test_curves_rungs_brackets_and_timeline(show, tmp_path):
    study = Study(tmp_path)
    study.search.record(Recovered(SECOND, "its worker died"))
    study.store()
    page = show(tmp_path)
    assert page.locator(".curve").count() == 9
    assert page.locator(".curve.best").get_attribute("data-trial") == WINNER
    assert page.locator("#curves .rung").count() == 3
    rungs = page.locator("#brackets .rungs > div")
    assert [rung.locator("tr.promoted").count() for rung in rungs.all()] == [3, 1, 0]
    progress = page.locator("#brackets summary").inner_text().replace("→", "->")
    assert "9/9 at 1 -> 3/3 at 3 -> 1/1 at 9" in progress and f"led by {WINNER}" in progress
    assert "the best 3 of 9 are promoted" in rungs.first.inner_text()
    assert "dropped: 3 already ahead" in rungs.first.inner_text()
    assert page.locator("#timeline .mark.pause").count() > 0
    assert page.locator("#timeline .mark.recovery").get_attribute("title") == "its worker died"

    page.locator("#findings").get_by_role("button", name=SECOND).click()
    assert page.locator(".curve.chosen").get_attribute("data-trial") == SECOND
    assert "its worker died" in page.locator("#chosen").inner_text()
    page.get_by_role("button", name="close").click()
    assert page.locator("#chosen").count() == 0


def test_a_raised_max_t_is_marked_on_the_finalist(show, tmp_path):
    Study(tmp_path).grow(9, 27)
    page = show(tmp_path)
    assert page.locator("#timeline .mark.extended").get_attribute("title") == "max_t was raised from 9 to 27"
    assert page.locator("#timeline .lane", has=page.locator(".extended")).inner_text().startswith(WINNER)
    assert page.locator("#curves .rung").count() == 4


def test_a_stock_folder_shows_its_restarts_and_findings(show):
    page = show(SAMPLES)
    assert page.locator(".curve.distrusted").count() == page.locator("#timeline .mark.restart").count() == 2
    assert page.locator("#timeline .mark.failure").count() == 1
    assert "assert delta >= 0" in page.locator("#findings").inner_text()
    page.get_by_label("Experiment").select_option("ray08-bohb-healthy")
    assert (page.locator(".curve").count(), page.locator(".curve.distrusted").count()) == (9, 0)


def test_names_configs_and_errors_stay_text(show, tmp_path):
    trial = plain_trial(
        tmp_path / "<b>&amp;", {"i": 1, MARKUP: 1.0, "config": {MARKUP: 1}, "trial_id": MARKUP}
    )
    (trial / "error.txt").write_text(f"ValueError: {MARKUP}", encoding="utf-8")
    page = show(trial, "--metric", MARKUP, "--mode", "min")
    page.locator("#trials button").click()
    assert page.title() == "Audit of <b>&amp;"
    assert page.locator("img").count() == 0
    assert page.locator("#chosen").text_content().count(MARKUP.strip()) == 3


@pytest.mark.parametrize("scores", [[], [0.0], [5.0, 5.0], [1e308, -1e308], [5e-324, 0.0], [1.0, 1 + 1e-15]])
def test_awkward_scores_still_draw(show, tmp_path, scores):
    rows = ({"i": i, "loss": loss, "timestamp": 7} for i, loss in enumerate(scores, 1))
    page = show(plain_trial(tmp_path, *rows))
    assert (page.locator(".curve").count(), page.locator("#trials button").count()) == (len(scores[:1]), 1)


def test_a_thousand_trials_stay_readable(show, tmp_path):
    Study(tmp_path, count=1000, max_t=27, checkpoints=False)
    page = show(tmp_path)
    assert page.locator(".curve").count() == 1000
    assert page.evaluate("document.body.scrollHeight") < 3000
    page.get_by_label("Filter the trials").fill("x='000003e")
    assert page.locator("#trials tr:visible").count() == 1 + 16
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_the_page_overwrites_nothing_but_a_page(finished):
    before = contents(finished)
    outcome = run("audit", finished, "--html", finished / "tuner.pkl")
    assert (outcome.code, "is not a page" in outcome.err) == (2, True)
    assert contents(finished) == before
