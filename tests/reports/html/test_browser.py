"""These tests open the pages from files, in real Chromium."""

import hashlib
import json
import os
import re
import shutil

import pytest

from benchmarks.virtual_run import virtual_run
from tests.experiments import labs
from tests.reports.html.runs import page_of, record, write_run
from tests.support import EXAMPLE, ROOT, need, treeplay
from treeplay.experiments.outputs import write_experiment
from treeplay.replay.view import ProgressView
from treeplay.reports.html import charts
from treeplay.reports.html.charts import Axis, Line
from treeplay.reports.html.markup import data_table, notices
from treeplay.reports.html.page import page as whole_page
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed
from treeplay.store.manifest import ServerFacts
from treeplay.store.record import NS_PER_S
from treeplay.store.state import State, Window

pytestmark = pytest.mark.one_core

HOSTILE = '</script><img src=x onerror="alert(1)"><!--<script>'
MARKUP = "<b>%{x}&lt;"  # Plotly's own, and short enough for a tick
QUIET = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--no-first-run"),
]
MARKS = """() => [...document.querySelectorAll(".chart")].map(chart =>
    [...chart.querySelectorAll(".js-line, .point, .shapelayer path")]
        .filter(mark => mark.getBoundingClientRect().width > 0).length)"""
# This script returns the WCAG contrast ratio of each text against its background, lowest first.
CONTRASTS = """() => {
    const paint = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
    const light = colours => {
        colours.forEach(colour => { paint.fillStyle = colour; paint.fillRect(0, 0, 1, 1); });
        const [r, g, b] = [...paint.getImageData(0, 0, 1, 1).data].map(byte => byte / 255)
            .map(v => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = e => e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : [];
    const hasText = e => e.placeholder || [...e.childNodes].some(n => n.nodeValue?.trim());
    return [...document.querySelectorAll("body :not(script)")].filter(hasText).map(e => {
        const style = getComputedStyle(e, e.placeholder && "::placeholder");
        const ink = e instanceof SVGElement ? style.fill : style.color;
        const [a, b] = [light(behind(e)), light([...behind(e), ink])];
        return [style.opacity < 1 ? 0 : Math.max(a / b, b / a), e.outerHTML.slice(0, 80)];
    }).sort((a, b) => a[0] - b[0]);
}"""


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
    """Open pages, and fail the test if one logs an error, fetches anything or opens a dialog."""
    context, faults = browser.new_context(has_touch=True), []

    def opened(path, width=1280, scheme="light"):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 1200})
        page.emulate_media(color_scheme=scheme)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda sent: sent.is_navigation_request() or faults.append(sent.url))
        page.goto(path.as_uri())
        assert drawn(page).locator("img, a[href^=http], .modebar-btn").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield opened
    context.close()
    assert not faults


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    """Write six nights of two points. From the fourth on, a new flag slows steps by a third."""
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


def drawn(page):
    page.locator("[aria-busy]").first.wait_for(state="detached")
    return page


def chart(page, title):
    figure = page.locator("figure", has=page.get_by_role("heading", name=title, exact=True))
    return figure.locator(".chart").first


def place(page, title, x, y=0.5):
    """Return the window coordinates of a position that is given in shares of the plotting area."""
    chart(drawn(page), title).scroll_into_view_if_needed()
    page.evaluate("new Promise(requestAnimationFrame)")  # scrolling hides the tip
    box = chart(page, title).locator(".nsewdrag").bounding_box()
    return box["x"] + x * box["width"], box["y"] + y * box["height"]


def point_at(page, *where):
    page.mouse.move(*place(page, *where))
    return page.locator("#tip")


def span(page, title):
    return chart(drawn(page), title).evaluate("chart => chart.layout.xaxis.range")


def trees(page):
    return chart(drawn(page), "Timeline").locator(".ytick").all_text_contents()


def framed(page):
    """Return the seconds at which the timeline's frame starts and ends, or None if it has none."""
    timeline = chart(drawn(page), "Timeline")
    frame = timeline.locator(".layer-between path[d$=Z]")
    if not frame.count():
        return None
    box, area = frame.bounding_box(), timeline.locator(".nsewdrag").bounding_box()
    start, end = span(page, "Timeline")
    edges = box["x"], box["x"] + box["width"]
    return [start + (end - start) * (x - area["x"]) / area["width"] for x in edges]


def page_with(path, *body):
    (path / "page.html").write_bytes(whole_page("Title", [], "", *body))
    return path / "page.html"


def wait_for_cue(table, text):
    cue = "([box, text]) => getComputedStyle(box, '::before').content === text"
    table.page.wait_for_function(cue, arg=[table.element_handle(), text])


def swipe(page, start, end):
    """Swipe a finger from `start` to `end`."""
    session = page.context.new_cdp_session(page)
    for step in range(11):
        x, y = (a + (b - a) * step / 10 for a, b in zip(start, end, strict=True))
        kind = "touchMove" if step else "touchStart"
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def all_drawn(page, count):
    marks = page.evaluate(MARKS)
    return len(marks) == count and min(marks) > 0


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (390, "dark")])
def test_a_run_draws_every_chart(visit, nights, width, scheme):
    page = visit(nights / "night0" / "c #16" / "report.html", width, scheme)
    assert all_drawn(page, 9)
    assert page.locator("h1 .badge").all_inner_texts() == ["valid", "simulated"]
    paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (paper == "rgb(255, 255, 255)") == (scheme == "light")
    assert page.evaluate(CONTRASTS)[0][0] >= 4.5


def test_charts_follow_a_change_of_theme_and_of_width(visit, tmp_path):
    page = visit(report(tmp_path, record()))
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")
    assert drawn(page).evaluate(CONTRASTS)[0][0] >= 4.5


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_badge_and_notice_has_a_contrast_of_4_5(visit, tmp_path, scheme):
    style = (ROOT / "treeplay" / "reports" / "html" / "report.css").read_text()
    words = ["unchanged", *re.findall(r"data-word\$?=(\w+)", style)]
    texts = [notices(kind, [kind]) for kind in ("plain", "warn", "bad")]
    (tmp_path / "page.html").write_bytes(whole_page("Title", words, "subtitle", texts))
    contrasts = visit(tmp_path / "page.html", scheme=scheme).evaluate(CONTRASTS)
    assert len(contrasts) > len(words) > 10
    assert contrasts[0][0] >= 4.5, contrasts[0]


def test_text_and_tables_need_no_script(browser, tmp_path):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(report(tmp_path, record()).as_uri())
        assert "64.0%" in page.locator(".cards").inner_text()
        assert page.get_by_role("row", name="Measured hit rate").is_visible()


def test_hover_gives_the_figures_under_the_pointer(visit, tmp_path):
    page = visit(report(tmp_path, record(sent_s=14, ttft_ms=500)))  # the axis is -10 s to 10 s
    assert "output: 50 tok/s" in point_at(page, "Output throughput", 15.5 / 20).inner_text()
    tip = point_at(page, "Timeline", 15 / 20, 0.16).inner_text()
    assert "trace-0" in tip and "TTFT 500 ms" in tip and "1,000 in, 640 cached, 50 out" in tip
    assert "360 uncached" in point_at(page, "TTFT against uncached tokens", 0.5).inner_text()


def test_time_charts_zoom_together_and_reset(visit, tmp_path):
    page = visit(report(tmp_path, *(record(n, sent_s=10.3 + n) for n in (0, 2, 3, 4, 5, 8))))
    end = place(page, "Load", 0.8)
    point_at(page, "Load", 0.6)
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    page.mouse.up()  # from 2 s to 6 s
    assert point_at(page, "Output throughput", 0.1).inner_text().startswith("2.5 s")
    assert "4 sessions" in page.locator(".controls").inner_text()
    page.get_by_text("Reset zoom").click()
    assert point_at(page, "Output throughput", 0.12).inner_text().startswith("-7.5 s")


def test_a_click_on_a_tree_zooms_to_it_and_a_double_click_resets(visit, tmp_path):
    page = visit(report(tmp_path, record(0, sent_s=11, ttft_ms=900), record(1, sent_s=18)))
    point_at(page, "Timeline", 0.1, 0.16)
    page.mouse.down()
    page.mouse.up()
    assert "TTFT 900 ms" in point_at(page, "Timeline", 0.2, 0.16).inner_text()
    assert trees(page) == ["#0"]
    page.wait_for_timeout(400)  # or the first click would pair with the last
    page.mouse.dblclick(*place(page, "Timeline", 0.5, 0.16))
    assert trees(page) == ["#0", "#1"]


def test_a_tree_that_is_shown_alone_keeps_no_bar_of_the_others(visit, tmp_path):
    others = record(1, outcome="failed", cause="HTTP 500"), record(2, outcome="cancelled")
    page = visit(report(tmp_path, record(0, sent_s=15, ttft_ms=900), *others))
    shapes = chart(page, "Timeline").locator(".shape-group path[d*=H]")
    before = shapes.count()
    page.get_by_role("button", name="#0").first.click()
    assert trees(page) == ["#0"]
    # Its rule, its agent, its wait, its decoding and its frame.
    assert (before > 5, shapes.count()) == (True, 5)


def test_a_request_from_a_table_is_framed_until_a_reset_brings_back_all_trees(visit, tmp_path):
    slow = record(0, sent_s=15, ttft_ms=900, request=1)
    page = visit(report(tmp_path, record(0), slow, record(0, sent_s=18, request=2), record(1)))
    assert framed(page) is None
    page.get_by_role("button", name="#0").first.click()
    assert (trees(page), framed(page)) == (["#0"], pytest.approx([5, 6.9], abs=0.1))
    page.locator("#tip", has_text="TTFT 900 ms").wait_for()
    page.get_by_text("Reset zoom").click()
    assert (trees(page), framed(page)) == (["#0", "#1"], None)


def test_a_first_tap_gives_a_requests_figures_and_a_second_zooms_to_it(visit, tmp_path):
    page = visit(report(tmp_path, record(0, sent_s=14, ttft_ms=900), record(1)), width=390)
    tip, request = page.locator("#tip"), ("Timeline", 15 / 20, 0.16)
    page.touchscreen.tap(*place(page, *request))
    assert span(page, "Timeline") == [-10, 10]
    assert tip.is_visible() and "TTFT 900 ms" in tip.inner_text()
    page.get_by_role("heading", name="Timeline").tap()
    assert not tip.is_visible()
    for _ in range(2):
        page.touchscreen.tap(*place(page, *request))
    assert (trees(page), framed(page)) == (["#0"], pytest.approx([4, 5.9], abs=0.1))


def test_a_dot_opens_its_link_only_at_a_second_tap(visit, tmp_path):
    (tmp_path / "next.html").write_text("<h1>Next</h1>")
    dot = Line("run", [0], [7], "markers", links=["next.html"])
    body = charts.chart("Dots", "", [dot], Axis(names=["only"]), Axis(tight=True))
    page = visit(page_with(tmp_path, body), width=390)
    page.touchscreen.tap(*place(page, "Dots", 0.5))
    assert page.locator("#tip div").all_inner_texts()[:3] == ["run", "only", "7"]
    page.touchscreen.tap(*place(page, "Dots", 0.5))
    page.get_by_role("heading", name="Next").wait_for()


def test_a_narrow_axis_names_the_marked_position_by_what_tells_it_apart(visit, tmp_path):
    hashes = [hashlib.sha1(bytes([number])).hexdigest() for number in range(30)]
    start = hashes[17][:8]
    days = range(1, 31)
    cases = [  # the names, the position of the rule, and its label
        (hashes, 17, f"{start}…"),
        ([f"registry.example/sglang:dev-{each}-cu130" for each in hashes], 17, f"…{start}…-cu130"),
        (
            [f"{n}-with-a-long-name-{each[:10]}" for n, each in enumerate(hashes)],
            17,
            f"17-with…{hashes[17][:10]}",
        ),
        ([f"nightly-2026-12-{day:02}" for day in days], 29, "nightly-2026-12-30"),
        ([f"nightly-2026-12-{day:02}" for day in days], 28, "nightly-2026-12-29"),
        ([f"nightly-run-202612{day:02}030000" for day in days], 1, "…run-20261202030000"),
    ]
    line = Line("value", [*range(30)], [1] * 30)
    body = [
        charts.chart(str(number), "", [line], Axis(names=names), Axis(), [(x, "here", "warn")])
        for number, (names, x, _) in enumerate(cases)
    ]
    page = visit(page_with(tmp_path, body), width=390)
    for number, (_, _, label) in enumerate(cases):
        ticks = chart(page, str(number)).locator(".xtick text:visible")
        assert label in ticks.all_text_contents()
        boxes = [tick.bounding_box() for tick in ticks.all()]
        edges = [edge for box in boxes for edge in (box["x"], box["x"] + box["width"])]
        assert edges == sorted(edges) and edges[0] >= 0 and edges[-1] <= 390


def test_a_table_shows_where_it_scrolls_and_keeps_its_notes_in_view(visit, tmp_path):
    wide = data_table(["heading"] * 12, [["1,000,000"] * 12], notes=["A long reason. " * 9])
    page = visit(page_with(tmp_path, wide, data_table(["narrow"], [["1"]])), width=390)
    wide, narrow = page.locator(".scroll").all()
    for pixels, arrows in {0: "→", 50: "← →", 5000: "←"}.items():
        wide.evaluate("(box, pixels) => box.scrollLeft = pixels", pixels)
        wait_for_cue(wide, f'"Scroll for more {arrows}"')
        note = page.get_by_text("A long reason.").bounding_box()
        assert note["x"] >= 0 and note["x"] + note["width"] <= 390
    wait_for_cue(narrow, "none")
    page.set_viewport_size({"width": 1280, "height": 800})
    wait_for_cue(wide, "none")


def test_crowded_steps_fade_behind_their_means_until_a_zoom_parts_them(visit, tmp_path):
    window = Window(10 * NS_PER_S, 510 * NS_PER_S, True, 1)
    page = visit(report(tmp_path, record(), state=State("complete", 511 * NS_PER_S, window)))
    output = chart(page, "Output throughput")
    opacities = "chart => chart.data.map(trace => trace.opacity)"
    assert output.evaluate(opacities) == [0.2, 1]
    assert "unmeasured" in output.text_content()
    for _ in range(3):
        output.press("+")
    drawn(page)
    assert output.evaluate(opacities) == [1]


def test_a_subagent_hangs_from_its_parent(visit, tmp_path):
    child = record(sent_s=15, request=1, agent=1, parent=0, agent_name="scout")
    page = visit(report(tmp_path, record(), child))
    assert "subagent scout, request 1" in point_at(page, "Timeline", 15.5 / 20, 2 / 6).inner_text()
    paths = chart(page, "Timeline").evaluate("chart => chart.layout.shapes.map(each => each.path)")
    assert re.search(r"M\d+,2V1", str(paths))  # from row 2 up to row 1


def test_trees_are_sorted_as_the_order_says_and_found_by_number_or_trace(visit, tmp_path):
    long = record(130, ended_ns=19 * NS_PER_S, last_token_ns=19 * NS_PER_S)
    page = visit(report(tmp_path, record(1, ttft_ms=500), record(13, ttft_ms=900), long))
    assert page.get_by_label("Order").input_value() == "Failed, then longest TTFT"
    assert trees(page) == ["#13", "#1", "#130"]
    page.get_by_label("Order").select_option("Longest end to end")
    assert trees(page) == ["#130", "#13", "#1"]
    for query, found in {"#13": ["#13"], " Trace-13": ["#130", "#13"], "#7": []}.items():
        page.get_by_label("Find a session").fill(query)
        assert trees(page) == found
    page.get_by_role("button", name="#130").first.click()
    assert trees(page) == ["#130"]
    assert span(page, "Load") == pytest.approx([1, 9], abs=0.3)


def test_the_keyboard_reaches_reads_and_zooms_a_chart(visit, tmp_path):
    page = visit(report(tmp_path, record(sent_s=14, ttft_ms=500)))
    for key in ("Tab", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    assert page.locator("#tip").inner_text().startswith("-8.5 s\noutput")
    page.keyboard.press("+")
    assert span(page, "Timeline") == [-9.25, 0.75]
    page.keyboard.press("Escape")
    assert span(page, "Timeline") == [-10, 10]
    place(page, "Timeline", 0)
    for key in ("ArrowRight", "ArrowRight"):  # the tree, then its request
        chart(page, "Timeline").press(key)
    assert "TTFT 500 ms" in page.locator("#tip").inner_text()
    page.keyboard.press("Enter")
    assert span(page, "Load") == pytest.approx([4, 5.5], abs=0.1)


def test_a_finger_zooms_sideways_and_scrolls_the_page_upwards(visit, tmp_path):
    page = visit(report(tmp_path, record()), width=390)
    swipe(page, place(page, "Latency", 0.5), place(page, "Latency", 0.75))
    assert span(page, "Timeline") == pytest.approx([0, 5], abs=0.1)
    swipe(page, place(page, "Latency", 0.5, 0.9), place(page, "Latency", 0.5, 0))
    page.wait_for_function("() => scrollY > 0")
    assert span(page, "Timeline") == pytest.approx([0, 5], abs=0.1)


def test_plotly_takes_no_name_for_markup(visit, tmp_path):
    link = '<a href="x.html" style="fill:red">y</a><br>$z$'
    dots = Line(link, [0], [1], "markers", labels=[link], links=[None])
    body = charts.chart("Dots", "", [dots], Axis(names=[MARKUP]), Axis(), [(0.3, MARKUP, "warn")])
    page = visit(page_with(tmp_path, body))
    assert page.locator(".xtick text").all_text_contents() == [MARKUP]
    assert page.locator(".annotation-text").all_text_contents() == [MARKUP, link]
    chart(page, "Dots").press("ArrowRight")
    assert page.locator("#tip div").all_inner_texts() == [link, link, MARKUP, "1"]
    assert page.locator("a, tspan").count() == 0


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
    assert page.locator(".number").all_inner_texts() == ["unknown"] * 5


def test_a_sweep_links_to_its_points(visit, nights):
    page = visit(nights / "night0" / "report.html", width=390)
    assert all_drawn(page, 5)
    page.locator(".scroll").evaluate("table => table.scrollLeft = 1000")
    assert page.locator(".scroll").evaluate("table => table.scrollLeft") > 100
    assert page.get_by_role("link", name="conc 16").bounding_box()["x"] > 0
    page.get_by_role("link", name="conc 16").click()
    assert "concurrency 16" in page.locator("h1").inner_text()
    page.get_by_role("link", name="all points").click()
    about = drawn(page).locator("header p").inner_text()
    assert re.fullmatch(r"simulated · sglang virtual · agentic.jsonl · [-\d, ]+ · tag=.*", about)
    assert HOSTILE in about


def test_a_dot_of_the_frontier_opens_its_run(visit, nights):
    page = visit(nights / "night0" / "report.html")
    dots = chart(page, "Output tok/s per GPU").locator(".trace").last.locator(".point")
    dot = dots.last.bounding_box()
    page.mouse.click(dot["x"] + dot["width"] / 2, dot["y"] + dot["height"] / 2)
    page.locator("h1", has_text="concurrency 16").wait_for(timeout=20_000)
    assert page.url.endswith("16/report.html")


def test_a_comparison_leads_with_its_verdict_and_names_the_flag(visit, nights, tmp_path):
    treeplay("compare", nights / "night0", nights / "night5", "--html", tmp_path / "page.html")
    page = visit(tmp_path / "page.html", width=390)
    assert page.locator("h1 .badge").first.inner_text() == "regressed"
    assert all_drawn(page, 2)
    assert (
        HOSTILE in page.locator("figure", has_text=re.compile("^What changed")).first.inner_text()
    )


def test_a_history_names_the_night_of_the_shift(visit, nights, tmp_path):
    treeplay("history", nights, "--html", tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    assert "night3" in page.locator(".notice.bad").first.inner_text()
    assert min(page.evaluate(MARKS)) > 0
    assert "night3" in page.locator(".chart").first.locator(".xtick text").all_text_contents()


def test_a_plan_defines_and_marks_the_size_that_loses_hits_and_gives_the_hosts_share(
    visit, tmp_path
):
    flags = ("--conc", 8, "--duration", 20, "--device-tokens", "30000,400000")
    treeplay("plan", EXAMPLE, *flags, "--hicache-ratio", "0,2", "--out", tmp_path)
    page = visit(tmp_path / "plan.html", width=390)
    assert all_drawn(page, 2)
    assert "over 5% of an unlimited cache's hits" in page.locator("figure").first.inner_text()
    alone, hosted = json.loads((tmp_path / "plan.json").read_text())["curves"]
    rules = chart(page, "Predicted prefix hit rate").evaluate("chart => chart.layout.shapes")
    assert [rule["x0"] for rule in rules] == [alone["collapse_tokens"]]
    line = chart(page, "Predicted prefix hit rate").evaluate("chart => chart.data[0]")
    assert line["y"][line["x"].index(rules[0]["x0"])] >= 0.95 * alone["unlimited"]["rate"]
    first, second = page.locator("table").all_inner_texts()
    assert "from host" not in first and "from host" in second
    assert f"{hosted['points'][0]['by_tier']['host']:.1%}" in second


@pytest.mark.parametrize(
    ("experiment", "title"),
    [
        ("ab", "Decode time per token"),
        ("bisect", "Decode time per token"),
        ("tune", "Output tok/s per GPU"),
    ],
)
def test_an_experiment_draws_its_launches_and_links_to_them(visit, tmp_path, experiment, title):
    def server(values):
        return labs.steps(1.2 if values["build"] == HOSTILE else 1)

    found = labs.conduct(experiment, server, tmp_path, vary={"build": [MARKUP, HOSTILE]})
    write_experiment(tmp_path, found, ProgressView())
    treeplay("report", tmp_path)
    page = visit(tmp_path / "report.html", width=390)
    assert all_drawn(page, 2 if experiment == "tune" else 1)
    assert HOSTILE in page.locator("main").inner_text()
    dot = chart(page, title).locator(".trace").last.locator(".point").last
    dot.scroll_into_view_if_needed()
    box = dot.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.locator("h1", has_text="concurrency 4").wait_for(timeout=20_000)
    page.get_by_role("link", name="all points").click()
    assert drawn(page).locator(".lead").inner_text() == found.lead[0]
