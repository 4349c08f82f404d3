import base64
import io
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dnnfl_fast.report import html
from dnnfl_fast.report.html.axes import Axis
from dnnfl_fast.report.page import Bars, Facts, Gallery, Lines, Page, Picture, Section, Table


def render_blocks(*blocks):
    return html.render_document(Page("a", "b", "good", "c", "d", [Section("e", "f", blocks)], {}))


def decode_picture(picture):
    (text,) = re.findall(r'base64,([^"]+)', render_blocks(Gallery([("", [picture])])))
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(text)))).astype(int)


@given(st.lists(st.floats(), max_size=40))
def test_any_numbers_are_drawn_within_their_chart(values):
    labels = list(map(str, values))
    document = render_blocks(
        Bars(labels, values, "y"), Lines({"a": (values[::-1], values)}, "x", "y")
    )
    places = re.findall(r' (?:x|y|y1|width|height)="([^"]*)%"', document)
    for path in re.findall(r' d="([^"]*)"', document):
        places += re.findall(r"[^MLh ]+", path)
    assert all(-0.02 <= float(place) <= 100.02 for place in places)
    assert bool(places) == bool(values)


@given(st.lists(st.floats(-1e15, 1e15), min_size=1, max_size=5))
def test_ticks_are_few_distinct_and_cover_values(values):
    axis = Axis.from_values(np.array(values))
    labels = [label for _, label in axis.list_ticks()]
    assert 2 <= len(set(labels)) == len(labels) <= 8
    slack = axis.step * 1e-5
    assert axis.low - slack <= min(values) and max(values) <= axis.high + slack


def test_empty_blocks_render_placeholder():
    blocks = Table(["a"], []), Bars([], [], "y"), Lines({"a": ([], [])}, "x", "y"), Gallery([])
    assert render_blocks(*blocks).count("Nothing to show") == 4


def test_page_size_is_bounded_and_truncation_is_stated():
    noise = Picture(torch.rand(3, 300, 300), "<" * 5000)
    many = range(200_000)
    document = render_blocks(
        Gallery([("", [noise] * 3)] * 5000),
        Table(["a", "b"], [["&" * 5000, 1]] * len(many)),
        Facts({f"{at}": "<" * 100 for at in many}),
        Bars(["<" * 5000] * len(many), many, "y"),
        Lines({f"{at}": (np.arange(1e5), np.arange(1e5)) for at in range(20)}, "x", "y"),
    )
    assert len(document.encode()) < 5e6
    for what in ("5,000 groups", "200,000 rows", "200,000 facts", "200,000 in all", "20 curves"):
        assert f"of {what}" in document


def test_page_size_is_bounded_with_many_blocks_and_sections():
    section = Section("&" * 5000, "&" * 5000, [Facts({"&" * 5000: "&" * 5000})] * 10)
    document = html.render_document(Page("a", "b", "good", "c", "`" * 10**6, [section] * 1000, {}))
    assert len(document.encode()) < 5e6
    assert "of 1,000 sections" in document and "of 10 parts" in document


def test_downsampling_preserves_extrema_and_marked_bars():
    values = np.ones(100_000)
    values[54_321] = 10
    labels = [f"unit{at}" for at in range(len(values))]
    document = render_blocks(Bars(labels, values, "y", [777]))
    assert "unit54321: 10" in document and "unit777: 1" in document
    assert "L54.32 0.00" in render_blocks(Lines({"a": (range(len(values)), values)}, "x", "y"))


def test_small_picture_keeps_its_pixels():
    pixels = torch.randint(256, (3, 5, 7), dtype=torch.uint8)
    for given_as in (pixels, pixels / 255):
        assert np.array_equal(decode_picture(Picture(given_as)), pixels.permute(1, 2, 0))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_overlay_highlights_correct_corner(dtype):
    overlay = torch.zeros(4, 4, dtype=dtype)
    overlay[:2, 2:] = 1
    reds = decode_picture(Picture(torch.full((1, 100, 200), 0.5), overlay=overlay))[..., 0]
    assert reds[10, -10] > 20 + max(reds[10, 10], reds[-10, -10], reds[-10, 10])


def test_nonprintable_text_is_escaped():
    document = render_blocks(Facts({"name": "a\x00\u202e\udcff"}))
    assert r"a\x00\u202e\udcff" in document.encode().decode()
    assert '<meta name="format-version" content="1">' in document
