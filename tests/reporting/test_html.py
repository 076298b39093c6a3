"""The leaderboard's HTML page and the HTML report, in Chromium."""

import csv
import re
import shlex
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

import wastebench
from tests.helpers import REPOSITORY_ROOT, create_scored_run, write_class_directories
from tests.helpers.leaderboard import copy_baseline, read_metadata, record_rerun
from tests.helpers.rankings import add_corruptions, create_entry, create_manifest
from wastebench.cli.main import main
from wastebench.leaderboard.checkout import Checkout
from wastebench.leaderboard.measurements import Export
from wastebench.leaderboard.ranking import rank_entries
from wastebench.reporting.html import render_leaderboard_html
from wastebench.runs.record import RunRecord

HTML_INJECTION = "</script><img src=x onerror=alert(1)>"
CLASS_INJECTION = "<img src=x onerror=alert(1)>"
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}
SEKAR = "#view=sekar/test"
OTHER_TEST_SETS = [
    ("compostnet", "test"),
    ("compostnet", "littered"),
    ("marine", "test"),
    ("wild", "landfill"),
    ("wild", "street"),
]
ENTRY_LINKS = "main .ranking tbody th a"


@pytest.fixture(scope="module")
def browser_context():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-gpu"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield browser.new_context(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture(scope="module")
def shared_page(browser_context):
    """Returns the page, and the list that collects its script errors, pop-ups and requests."""
    page, errors = browser_context.new_page(), []
    page.route(re.compile("^(?!file:|data:)"), lambda route: (errors.append(route.request.url), route.abort()))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    return page, errors


@pytest.fixture
def open_page(shared_page):
    page, errors = shared_page
    errors.clear()

    def load_file(file, fragment="", viewport=DESKTOP, color_scheme="light"):
        page.goto("about:blank")
        page.set_viewport_size(viewport)
        page.emulate_media(color_scheme=color_scheme)
        page.goto(file.as_uri() + fragment)
        return page

    yield load_file
    assert errors == []


@pytest.fixture(scope="module")
def rankings():
    """A ranking for each test set of the overall tables. `sekar` has every kind of entry."""
    manifest = create_manifest(["a", "b"], 200)
    export = Export(digest="", format="onnx", precision="int8", size_bytes=2_304_000, agreement=1)
    large = create_entry("large", manifest, 0.96, "sekar", size_bytes=465_440_000, latency_seconds=0.2194)
    small = create_entry("small", manifest, 0.88, "sekar", size_bytes=1_084_000, latency_seconds=0.00204)
    entries = [
        add_corruptions(large, [0.9, 0.8]),
        add_corruptions(small, [0.7, 0.6]),
        create_entry("unmeasured", manifest, 0.94, "sekar", size_bytes=1_700_000),
        create_entry("exported", manifest, 0.92, "sekar", size_bytes=30_000_000, latency_seconds=0.01, export=export),
        create_entry("near-large", manifest, 0.955, "sekar", size_bytes=470_000_000, latency_seconds=0.3),
        create_entry(HTML_INJECTION, manifest, 0.98, "sekar", size_bytes=50_000_000, name="new", is_reproduced=False),
        create_entry("random", manifest, 0.5, "sekar", size_bytes=182, latency_seconds=0.001),
    ]
    few_shot = {
        shots: rank_entries([create_entry("large", manifest, accuracy, "sekar", shots=shots)], True)
        for shots, accuracy in {1: 0.6, 5: 0.7, 16: 0.8}.items()
    }
    others = [
        rank_entries(
            [
                replace(entry, dataset=dataset, test_set=test_set, manifest=renamed, submitted_corruptions=None)
                for entry in entries
            ],
            True,
        )
        for dataset, test_set in OTHER_TEST_SETS
        if (renamed := replace(manifest, rows=tuple(row._replace(split=test_set) for row in manifest.rows)))
    ]
    return [replace(rank_entries(entries, True), few_shot=few_shot), *others]


@pytest.fixture(scope="module")
def public_file(rankings, tmp_path_factory):
    """The page as the workflow publishes it."""
    file = tmp_path_factory.mktemp("site") / "index.html"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GITHUB_SERVER_URL", "https://github.example")
        patch.setenv("GITHUB_REPOSITORY", "owner/name")
        file.write_text(render_leaderboard_html(rankings, Checkout(REPOSITORY_ROOT)), encoding="utf-8")
    return file


def get_point(page, label):
    return page.locator(f'.cost-plot a[aria-label^="{label}:"] circle')


def move_to_point(page, point):
    point.scroll_into_view_if_needed()
    box = point.bounding_box()
    page.mouse.move(*(position := (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)))
    return position


def test_the_first_screen_has_the_overall_rankings_and_how_to_submit(open_page, public_file):
    page = open_page(public_file)
    expect(page.locator(".lead")).to_contain_text("waste")
    expect(page.locator(".submit pre")).to_contain_text("wastebench submit")
    tables = page.locator(".overall table")
    for locator in (page.locator(".submit"), tables.nth(0), tables.nth(1)):
        expect(locator).to_be_in_viewport(ratio=1)
    expect(tables.first.locator("tbody th")).to_have_text(
        ["large", "near-large", "unmeasured", "exported", "small", "random"]
    )
    tables.nth(1).get_by_role("link", name="street").click()
    expect(page.locator("h1")).to_have_text("wild: street")
    expect(page.locator(".lead")).not_to_be_empty()
    expect(page.get_by_role("link", name="Dataset card")).to_have_attribute(
        "href", "https://github.example/owner/name/blob/main/datasets/wild/README.md"
    )


def test_a_budget_keeps_unmeasured_entries_and_uses_displayed_and_exported_sizes(open_page, public_file):
    page = open_page(public_file, SEKAR)
    names, size, latency = page.locator(ENTRY_LINKS), page.get_by_label("Size up to"), page.get_by_label("Latency up")
    size.fill("10")
    latency.fill("20")
    expect(names).to_have_text(["unmeasured", "exported", "small", "random"])
    expect(page.locator("tbody th:has(.badge)")).to_have_text(["unmeasuredlatency not measured"])
    expect(page.get_by_role("status")).to_contain_text("4 of 7 entries, of which 1 may exceed")
    size.fill("1.08")
    latency.fill("2")
    expect(names).to_have_text(["small", "random"])
    size.fill("1.07")
    expect(names).to_have_text(["random"])
    size.fill("465.4")
    latency.fill("219")
    expect(names.first).to_have_text("large")


def test_reload_back_and_forward_restore_the_view_filters_order_and_entry(open_page, public_file):
    page = open_page(public_file)
    names, size = page.locator(ENTRY_LINKS), page.get_by_label("Size up to")
    page.locator("nav").get_by_role("link", name="sekar: test").click()
    size.press_sequentially("2.35")
    page.locator("thead").get_by_role("button", name="Size").click()
    names.last.click()
    expect(page).to_have_url(re.compile(r"#view=sekar/test&size=2\.35&sort=Size&entry=exported$"))
    page.reload()
    expect(page.locator("dialog h2")).to_have_text("exported")
    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()
    expect(names).to_have_text(["random", "small", "unmeasured", "exported"])
    page.go_back()
    page.go_back()
    expect(size).to_have_value("")
    expect(names).to_have_count(7)
    page.go_back()
    expect(page.locator("h1")).to_contain_text("leaderboard")
    page.go_forward()
    page.go_forward()
    expect(size).to_have_value("2.35")
    expect(names).to_have_text(["unmeasured", "exported", "small", "random"])


def test_a_link_to_a_missing_entry_says_so(open_page, public_file):
    page = open_page(public_file, f"{SEKAR}&entry=<b>removed&size=abc&sort=constructor")
    expect(page.get_by_role("alert")).to_contain_text("<b>removed")
    expect(page.locator(ENTRY_LINKS)).to_have_count(7)


def test_unverified_entries_are_ranked_separately_and_never_on_the_frontier(open_page, public_file):
    page = open_page(public_file, f"{SEKAR}&sort=-Accuracy")
    expect(page.locator(".ranking tbody").last.locator("tr")).to_have_text(
        [re.compile("Not verified"), re.compile(rf"1{re.escape(HTML_INJECTION)} \?98\.0")]
    )
    expect(page.locator(".cost-plot .plot .unverified")).to_have_count(1)
    expect(get_point(page, "large")).to_have_class("point optimal")
    assert "± 0.0" not in page.inner_text("main")
    page.locator(ENTRY_LINKS).last.click()
    expect(page.locator("dialog")).to_contain_text(f"{HTML_INJECTION}CloseNot verified")
    page.get_by_role("button", name="Close").click()
    page.get_by_label("Verified only").check()
    expect(page.locator("main")).not_to_contain_text(HTML_INJECTION)


def test_the_plot_fits_its_data_hits_the_nearest_point_and_follows_the_filters(open_page, public_file):
    page = open_page(public_file, SEKAR)
    expect(page.locator(".cost-plot .y-tick").first).to_have_text("86")
    expect(page.locator(".cost-plot .legend li")).to_have_count(3)
    for label in ("large", "near-large"):
        position = move_to_point(page, get_point(page, label))
        expect(page.get_by_role("tooltip").locator("b")).to_have_text(label)
        page.mouse.click(*position)
        expect(page.locator("dialog h2")).to_have_text(label)
        page.keyboard.press("Escape")
        expect(page).to_have_url(re.compile(f"{SEKAR}$"))
    expect(get_point(page, "near-large")).to_have_class("point dominated")
    page.get_by_label("Search").fill("near")
    expect(page.locator(".cost-plot .plot circle")).to_have_class(["point optimal"])
    page.get_by_role("link", name="Clear filters").click()
    page.get_by_role("group", name="Cost").get_by_role("button", name="Latency").click()
    expect(page.locator(".cost-plot .plot circle")).to_have_count(4)


def test_learning_curves_and_corruptions_are_plotted(open_page, public_file):
    page = open_page(public_file, f"{SEKAR}&size=500")
    curves, robustness = page.locator(".line-chart").all()
    expect(curves.locator(".plot .marker")).to_have_text(
        ["large, 1-shot: 60.0", "large, 5-shot: 70.0", "large, 16-shot: 80.0", "large, All images: 96.0"]
    )
    expect(robustness.locator(".plot .marker")).to_have_count(2 * 5 * 3)
    page.get_by_label("Size up to").fill("2")
    expect(robustness.locator(".plot").first.locator(".marker")).to_have_text(
        ["small, clean: 88.0", "small, motion-blur-1: 70.0", "small, motion-blur-2: 60.0"]
    )


def test_names_stay_beside_their_figures_on_a_dark_phone(open_page, public_file):
    page = open_page(public_file, viewport=PHONE, color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 22, 27)")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    page.get_by_label("View", exact=True).select_option("sekar/test")
    row = page.locator(".ranking tbody tr:has(th)").first
    row.locator("td").last.scroll_into_view_if_needed()
    name, latency = row.locator("th").bounding_box(), row.locator("td").last.bounding_box()
    assert 0 < name["x"] < name["x"] + name["width"] <= latency["x"] < PHONE["width"]
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_an_entry_opens_and_closes_by_keyboard(open_page, public_file):
    page = open_page(public_file, SEKAR)
    for link in (page.locator(ENTRY_LINKS).first, page.locator('.cost-plot a[aria-label^="large:"]')):
        link.focus()
        page.keyboard.press("Enter")
        expect(page.locator("dialog h2")).to_have_text("large")
        page.keyboard.press("Escape")
        expect(page).to_have_url(re.compile(f"{SEKAR}$"))
        expect(link).to_be_focused()


def test_links_resolve_in_a_clone(open_page, checkout, monkeypatch):
    monkeypatch.delenv("GITHUB_REPOSITORY", raising=False)
    directory = copy_baseline(checkout)
    wastebench.build_leaderboard(checkout)
    page = open_page(checkout / "leaderboard/index.html", "#view=trashnet/test&entry=random")
    expect(page.locator("dialog pre")).to_have_text(read_metadata(directory)["datasets"]["trashnet"]["command"])
    urls = page.locator("a[href^='../']").evaluate_all("links => links.map(link => link.href)")
    expected_files = [checkout / "datasets/trashnet/README.md", directory / "submission.json"]
    assert urls == [file.as_uri() for file in expected_files if file.exists()]


def test_a_copied_command_runs_the_same_entry(open_page, mlflow_store, tmp_path, monkeypatch, capsys):
    write_class_directories(directory := tmp_path / "ann's images", {"a": 10, "b": 10})
    (result,) = wastebench.evaluate("majority", directory)
    wastebench.report(out=tmp_path / "report.html")
    page = open_page(tmp_path / "report.html", f"#entry={result.run_id}")
    page.get_by_role("button", name="Copy").click()
    expect(page.locator("dialog .code button")).to_have_text("Copied")
    program, *arguments = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    assert (program, main(arguments)) == ("wastebench", 0)
    assert result.run_id[:8] in capsys.readouterr().out
    assert len(wastebench.list_runs()) == 1


def test_a_report_lists_local_entries_first_and_opens_them_from_the_plot(open_page, checkout, mlflow_store, tmp_path):
    for seed in range(3):
        create_scored_run("my_tool", "trashnet", seed, right=0.1)
    for run in wastebench.list_runs():
        record = RunRecord.read(run_directory := tmp_path / run["folder"])
        record.model_copy(update={"model_size_bytes": 1000}).write(run_directory)
    record_rerun(checkout, copy_baseline(checkout))
    record_rerun(checkout, wastebench.submit("my_tool", repo=checkout))
    create_scored_run("worst", "trashnet", right=0)
    wastebench.report(out=tmp_path / "report.html", repo=checkout)
    page = open_page(tmp_path / "report.html")
    expect(page.locator(ENTRY_LINKS)).to_have_text(["my_tool", "worst", "my_tool", "random"])
    assert page.locator(".scrollable").first.evaluate("box => box.scrollHeight == box.clientHeight")
    page.mouse.click(*move_to_point(page, page.locator(".cost-plot .plot circle.local")))
    expect(page.locator("dialog")).to_contain_text("my_toolCloseYour entry")


def test_misclassified_images_are_filtered_by_class(open_page, mlflow_store, tmp_path):
    write_class_directories(directory := tmp_path / "50% <b>&", {CLASS_INJECTION: 20, "a": 20, "b": 20})
    result = create_scored_run("my_tool", directory, right=0.3)
    record = RunRecord.read(run_directory := result.predictions.parents[2])
    record.model_copy(update={"warnings": [HTML_INJECTION]}).write(run_directory)
    rows = list(csv.DictReader(result.predictions.read_text().splitlines()))
    errors = [row["id"] for row in rows if not row["id"].startswith(f"{row['prediction']}/")]
    wastebench.report(out=tmp_path / "report.html")
    page = open_page(tmp_path / "report.html", viewport=PHONE)
    expect(page.locator("h1")).to_contain_text(directory.name)
    expect(page.locator(".warning:visible")).to_have_text(f"Warning: my_tool: {HTML_INJECTION}")
    page.locator(ENTRY_LINKS).click()
    names = page.locator("dialog figure:has(img) b")
    expect(names).to_have_text(errors)
    page.get_by_label("Label").select_option("a")
    page.reload()
    expect(names).to_have_text([name for name in errors if name.startswith("a/")])
    page.locator(".confusion tbody tr").last.get_by_role("link").click()
    expect(names).to_have_text([name for name in errors if name.startswith("b/")])
    expect(page.get_by_label("Predicted")).to_have_value(CLASS_INJECTION)
    assert 0 < names.count() < len(errors)
