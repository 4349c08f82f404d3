"""Pages in headless Chromium."""

import io
import math
import shutil

import pytest
import torch
from PIL import Image

import dnnfl_fast as dnnfl
from dnnfl_fast.report import html
from dnnfl_fast.report.page import Bars, Facts, Gallery, Lines, Page, Picture, Section, Table
from tests import networks
from tests.diagnosis.slices import backdoor

FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
MARKUP = '</title></style></script><img src=x onerror="document.title=1">\'{{ 7 * 7 }}&amp;'


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=FLAGS.split())


@pytest.fixture
def open_page(browser, tmp_path):
    """A function that opens an HTML document. Any console message or other request fails."""
    errors, tabs = [], []

    def open_page(document, width=1200, **options):
        path = tmp_path / f"{len(tabs)}.html"
        path.write_text(document, "utf-8")
        tabs.append(tab := browser.new_page(viewport={"width": width, "height": 700}, **options))
        tab.on("console", lambda message: errors.append(message.text))
        tab.on("pageerror", errors.append)
        tab.on(
            "request",
            lambda page_request: (
                page_request.url == path.as_uri() or errors.append(page_request.url)
            ),
        )
        tab.goto(path.as_uri())
        return tab

    yield open_page
    for tab in tabs:
        tab.close()
    assert not errors


def create_page(*blocks, text="text"):
    sections = [Section(text, text, blocks)]
    return Page(text, text, "bad", text, text, sections, {text: text}, {text: text}, text)


def create_page_with_all_blocks(text):
    return create_page(
        Table([text], [[text]]),
        Facts({text: text}),
        Bars([text], [1], text),
        Bars([text] * 20, range(20), text, [3]),
        Lines({text: ([0, 1], [0, 1])}, text, text),
        Gallery([(text, [Picture(torch.rand(3, 8, 8), text)])]),
        text=text,
    )


@pytest.fixture(scope="module")
def localization(image_directory):
    oracle = ["labels", "rotate"]
    return dnnfl.localize(networks.build_resnet(), image_directory, method="ochiai", oracle=oracle)


def test_columns_sort_by_value_with_blanks_last(open_page):
    rows = [
        ["layer10", 9.0, "9.5%"],
        ["layer2", math.nan, "1,000.0%"],
        ["layer1", math.inf, None],
        ["layer3", -math.inf, "-2.0%"],
        ["layer4", 10, "10.0%"],
    ]
    tab = open_page(html.render_document(create_page(Table(["name", "score", "share"], rows))))

    def sort_by_column(column):
        tab.get_by_role("button", name=column).click()
        return [int(name[5:]) for name in tab.locator("td:first-child").all_inner_texts()]

    assert sort_by_column("name") == [1, 2, 3, 4, 10]
    assert sort_by_column("score") == [1, 4, 10, 3, 2]
    assert sort_by_column("score") == [3, 10, 4, 1, 2]
    assert sort_by_column("share") == [2, 4, 10, 3, 1]


def test_markup_in_names_is_escaped(open_page):
    plain, with_markup = (
        open_page(html.render_document(create_page_with_all_blocks(text)))
        for text in ("text", MARKUP)
    )
    tags = "[...document.querySelectorAll(':not(wbr)')].map(element => element.tagName)"
    assert with_markup.evaluate(tags) == plain.evaluate(tags)
    for selector in ("h1", "td", ".advice span", ".rows span", "pre", ".group figcaption"):
        assert with_markup.locator(selector).first.text_content() == MARKUP


def test_bar_lengths_are_proportional_to_values(open_page):
    values = [1, 4, -2, math.nan, math.inf]
    tab = open_page(html.render_document(create_page(Bars(list("abcde"), values, "score"))))
    one, four, negative, nan, inf = tab.locator(".rows rect").evaluate_all(
        "rects => rects.map(rect => rect.getBoundingClientRect().toJSON())"
    )
    assert (four["width"], negative["width"]) == pytest.approx(
        (4 * one["width"], 2 * one["width"]), abs=1
    )
    assert negative["right"] == pytest.approx(one["left"], abs=1)
    assert nan["width"] == 0 and inf["width"] > four["width"]


def test_curve_passes_through_its_ticks(open_page):
    tab = open_page(
        html.render_document(create_page(Lines({"a": (range(5001), range(5001))}, "x", "y")))
    )
    curve = tab.locator(".plot path").first.evaluate("p => p.getBoundingClientRect().toJSON()")
    bottom = tab.locator(".plot line").first.bounding_box()
    top = tab.locator(".plot line").last.bounding_box()
    assert (curve["left"], curve["width"]) == pytest.approx((top["x"], top["width"]), abs=2)
    assert (curve["top"], curve["bottom"]) == pytest.approx((top["y"], bottom["y"]), abs=2)


@pytest.mark.parametrize("width", [340, 1200])
def test_verdict_is_on_the_first_screen_and_nothing_overflows(open_page, localization, width):
    tab = open_page(html.render_document(localization.report().page()), width)
    advice = tab.locator(".advice").bounding_box()
    assert advice["y"] + advice["height"] < 700
    assert localization.suspects[0].layer in tab.locator("h1").inner_text()
    assert tab.evaluate("document.images.length && [...document.images].every(i => i.naturalWidth)")
    for checked_tab in (
        tab,
        open_page(html.render_document(create_page_with_all_blocks("x" * 300)), width),
    ):
        assert checked_tab.evaluate("document.documentElement.scrollWidth") == width


@pytest.mark.parametrize(("scheme", "is_light"), [("light", True), ("dark", False)])
def test_page_follows_color_scheme(open_page, scheme, is_light):
    tab = open_page(html.render_document(create_page_with_all_blocks("text")), color_scheme=scheme)
    screenshot = Image.open(io.BytesIO(tab.screenshot())).convert("L")
    darkest, lightest = screenshot.getextrema()
    assert (screenshot.getpixel((1, 1)) > 128) == is_light and lightest - darkest > 180


def test_notebook_iframe_sorts_and_isolates_styles(open_page, localization):
    cell = "<h1 id=notebook>Notes</h1><table><tr><th>a</th></tr></table>"
    styles = "[...document.querySelectorAll('body, h1, th')].map(e => getComputedStyle(e).font)"
    tab = open_page(f"<!doctype html><meta charset=utf-8>{cell}{localization._repr_html_()}")
    assert tab.evaluate(styles) == open_page(f"<!doctype html>{cell}").evaluate(styles)
    table = tab.frame_locator("iframe").locator("table").first
    table.get_by_role("button", name="rank").click()
    ranks = [float(text) for text in table.locator("td:first-child").all_inner_texts()]
    assert ranks == sorted((suspect.rank for suspect in localization.suspects), reverse=True)


@pytest.mark.parametrize("width", [360, 1200])
def test_slice_page_shows_the_trigger(open_page, width):
    tab = open_page(html.render_document(backdoor.localize_backdoor().report().page()), width)
    titles = tab.locator("h2").all_inner_texts()
    assert titles[:2] == ["Slices", "Slice 1"]
    assert {"Recall by class", "Likely wrong labels"} <= set(titles)
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    mean = Image.open(io.BytesIO(tab.get_by_alt_text("their mean").screenshot())).convert("RGB")
    assert mean.getpixel((mean.width * 2.5 // 12, mean.height * 9.5 // 12)) == (255, 0, 0)
