"""The Jinja templates, which escape and truncate all text of a page."""

import functools
from pathlib import Path
from typing import Any

from markupsafe import Markup

from dnnfl_fast.report.text import escape_control_characters

TEMPLATES = Path(__file__).with_name("templates")
MAX_TEXT_LENGTH = 2000


@functools.cache
def load_macros() -> Any:
    """Return the macros of page.html, as functions that return escaped markup."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        finalize=_sanitize_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").module


def _sanitize_text(value: object) -> object:
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    text = escape_control_characters(value[: MAX_TEXT_LENGTH + 1])
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[:MAX_TEXT_LENGTH]}…"
