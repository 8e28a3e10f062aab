"""The pages in real Chromium, opened from files."""

import os
import shutil

import pytest

from benchmarks.virtual_run import virtual_run
from tests.reports.html.runs import page_of, record, write_run
from tests.support import EXAMPLE, need, treeplay
from treeplay.servers.facts import ServerFacts
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.store.state import State

HOSTILE = '</script><img src=x onerror="alert(1)"><!--<script>'
QUIET = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--no-first-run"),
]
# For each chart, how many pixels have a colour. Axes, grids and shading are grey.
COLOURED_PIXELS = """() => [...document.querySelectorAll(".chart")].map(chart => {
    const canvas = chart.querySelector("canvas");
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return data.filter((red, i) => i % 4 == 0 && Math.abs(red - data[i + 2]) > 80).length;
})"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = need(shutil.which("chromium"), "chromium")
    with sync_playwright() as playwright:
        is_root = os.geteuid() == 0
        yield playwright.chromium.launch(
            executable_path=path, args=QUIET, chromium_sandbox=not is_root
        )


@pytest.fixture
def visit(browser):
    """Fails the test if a page logs an error, asks for anything, or opens a dialog."""
    context, faults = browser.new_context(), []

    def opened(path, width=1280, scheme="light"):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 1200})
        page.emulate_media(color_scheme=scheme)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda sent: sent.is_navigation_request() or faults.append(sent.url))
        page.goto(path.as_uri())
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield opened
    context.close()
    assert not faults


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    """Six nights of two points. From the fourth, a new flag makes each step a third slower."""
    top = tmp_path_factory.mktemp("nights")
    for night in range(6):
        for conc in (8, 16):
            settings = Settings(trace=str(EXAMPLE), conc=conc, duration=30, label={"tag": HOSTILE})
            speed, flags = (Speed(), {}) if night < 3 else (Speed(step_ms=24), {HOSTILE: True})
            out = top / f"night{night}" / f"c #{conc}"
            virtual_run(settings, EngineSettings(dp_size=1), speed, out, flags=flags)
    treeplay("report", top / "night0")
    return top


def report(path, *records, **options):
    (path / "report.html").write_bytes(page_of(write_run(path, records, **options)))
    return path / "report.html"


def point_at(page, title, x, y=0.5):
    """`x` and `y` are shares of the plotting area."""
    area = page.locator("figure", has=page.get_by_role("heading", name=title, exact=True))
    area = area.locator(".u-over")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
    return page.locator("#tip")


def all_drawn(page, count):
    pixels = page.evaluate(COLOURED_PIXELS)
    return len(pixels) == count and min(pixels) > 15


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (390, "dark")])
def test_a_run_draws_every_chart(visit, nights, width, scheme):
    page = visit(nights / "night0" / "c #16" / "report.html", width, scheme)
    assert all_drawn(page, 9)
    assert page.locator("h1 .badge").all_inner_texts() == ["valid", "simulated"]
    paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (paper == "rgb(255, 255, 255)") == (scheme == "light")


def test_hover_gives_the_figures_under_the_pointer(visit, tmp_path):
    page = visit(report(tmp_path, record(sent_s=14, ttft_ms=500)))  # the axis is -10 s to 10 s
    assert "output: 50 tok/s" in point_at(page, "Output throughput", 15.5 / 20).inner_text()
    tip = point_at(page, "Timeline", 15 / 20, 0.16).inner_text()
    assert "trace-0" in tip and "TTFT 500 ms" in tip and "1,000 in, 640 cached, 50 out" in tip
    assert "360 uncached" in point_at(page, "TTFT against uncached tokens", 0.5).inner_text()


def test_time_charts_zoom_together_and_reset(visit, tmp_path):
    page = visit(report(tmp_path, *(record(n, sent_s=10.3 + n) for n in (0, 2, 3, 4, 5, 8))))
    point_at(page, "Load", 0.6)
    page.mouse.down()
    point_at(page, "Load", 0.8)
    page.mouse.up()  # from 2 s to 6 s
    assert point_at(page, "Output throughput", 0.1).inner_text().startswith("2.5 s")
    assert "4 trees" in page.locator(".controls").inner_text()
    page.get_by_text("Reset zoom").click()
    assert point_at(page, "Output throughput", 0.12).inner_text().startswith("-7.5 s")


def test_a_click_on_a_tree_zooms_to_it_and_a_double_click_resets(visit, tmp_path):
    page = visit(report(tmp_path, record(0, sent_s=11, ttft_ms=900), record(1, sent_s=18)))
    point_at(page, "Timeline", 0.1, 0.16)
    page.mouse.down()
    page.mouse.up()
    assert "TTFT 900 ms" in point_at(page, "Timeline", 0.2, 0.16).inner_text()
    page.locator(".u-over").first.dblclick()
    assert "2 trees" in page.locator(".controls").inner_text()


def test_hostile_text_stays_text_and_flags_can_be_filtered(visit, tmp_path):
    failed = record(trace=HOSTILE, outcome="failed", cause="HTTP 500", message=HOSTILE)
    facts = ServerFacts(model=HOSTILE, flags={"page_size": 64, HOSTILE: HOSTILE})
    page = visit(report(tmp_path, failed, facts=facts, label={"tag": HOSTILE}))
    for place in ("h1", "header p", "section:has(h2:text('Failures'))", ".filtered"):
        assert HOSTILE in page.locator(place).inner_text()
    assert HOSTILE in point_at(page, "Timeline", 11.5 / 20, 0.16).inner_text()
    page.fill("#filter", "--page-size")
    assert {*page.locator(".filtered td:first-child:visible").all_inner_texts()} == {"page_size"}


def test_an_aborted_run_with_no_records_leads_with_its_reason(visit, tmp_path):
    page = visit(report(tmp_path, state=State("aborted", problems=["the server went away"])))
    assert page.locator("h1 .badge").all_inner_texts() == ["invalid", "aborted"]
    assert page.locator("header + p").inner_text() == "the server went away"
    assert page.locator(".number").all_inner_texts() == ["unknown"] * 4


def test_a_sweep_links_to_its_points(visit, nights):
    page = visit(nights / "night0" / "report.html", width=390)
    assert all_drawn(page, 4)
    page.get_by_role("link", name="conc 16").click()
    assert "concurrency 16" in page.locator("h1").inner_text()


def test_a_comparison_leads_with_its_verdict_and_names_the_flag(visit, nights, tmp_path):
    treeplay("compare", nights / "night0", nights / "night5", "--html", tmp_path / "page.html")
    page = visit(tmp_path / "page.html", width=390)
    assert page.locator("h1 .badge").first.inner_text() == "regressed"
    assert all_drawn(page, 3)
    assert HOSTILE in page.locator("figure", has_text="What differs").first.inner_text()


def test_a_history_names_the_night_of_the_shift(visit, nights, tmp_path):
    treeplay("history", nights, "--html", tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    assert "night3" in page.locator(".notice.bad").first.inner_text()
    assert min(page.evaluate(COLOURED_PIXELS)) > 15


def test_a_plan_draws_a_chart_for_each_host_tier(visit, tmp_path):
    flags = ("--conc", "2,4", "--duration", 20, "--device-tokens", "50000,200000")
    treeplay("plan", EXAMPLE, *flags, "--hicache-ratio", "0,2", "--out", tmp_path)
    assert all_drawn(visit(tmp_path / "plan.html", width=390), 2)
