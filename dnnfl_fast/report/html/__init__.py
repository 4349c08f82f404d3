"""Pages as self-contained HTML."""

import base64
import hashlib
import re

from markupsafe import Markup

from dnnfl_fast import __version__
from dnnfl_fast.report.html import blocks
from dnnfl_fast.report.html.markup import MAX_TEXT_LENGTH, TEMPLATES, load_macros
from dnnfl_fast.report.page import Facts, Page, Section

FORMAT_VERSION = 1
_BLOCK_BYTES = 3_800_000
"""The budget of all blocks together. The rest of a page is under 1,000,000 bytes."""
_RUN_BYTES = 100_000
_MAX_SECTIONS = 40
_MAX_FIGURES = 6


def render_document(page: Page) -> str:
    """Render `page` as one HTML document of under 5 MB, without external resources."""
    style, script = ((TEMPLATES / name).read_text("utf-8") for name in ("page.css", "sort.js"))
    headline, *details = re.split(r"(?<=\.) (?=[A-Z0-9])", page.summary, maxsplit=1)
    sections = page.sections[:_MAX_SECTIONS]
    return str(
        load_macros().document(
            page,
            headline=headline,
            details="".join(details),
            advice=page.advice[:MAX_TEXT_LENGTH].split("`"),
            figures=list(page.figures.items())[:_MAX_FIGURES],
            sections=list(zip(sections, _render_sections(list(sections)), strict=True)),
            run=blocks.render_block(Facts(page.run), _RUN_BYTES),
            style=Markup(style),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            versions=(__version__, FORMAT_VERSION),
        )
    )


def render_iframe(page: Page) -> str:
    """Render `page` in an iframe, which isolates its styles from a notebook's."""
    return str(load_macros().frame(page, Markup.escape(render_document(page))))


def _render_sections(sections: list[Section]) -> list[list[Markup]]:
    """Render the blocks, giving each an equal part of the remaining byte budget."""
    byte_budget, block_count = _BLOCK_BYTES, sum(len(section.blocks) for section in sections)
    bodies: list[list[Markup]] = [[] for _ in sections]
    for section, body in zip(sections, bodies, strict=True):
        for block in section.blocks:
            markup = blocks.render_block(block, byte_budget // block_count)
            if (size := len(markup.encode())) > byte_budget:
                body.append(load_macros().left_out(len(body), len(section.blocks), "parts"))
                block_count -= len(section.blocks) - len(body) + 1
                break
            body.append(markup)
            byte_budget, block_count = byte_budget - size, block_count - 1
    return bodies
