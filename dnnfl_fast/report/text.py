"""Escape user-supplied text for terminals, pages and spreadsheets."""


def escape_control_characters(text: str) -> str:
    """Replace non-printable characters and undecodable bytes with backslash escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def escape_spreadsheet_cell(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    text = escape_control_characters(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_index(index: tuple[int, ...]) -> str:
    return ", ".join(map(str, index)) or "all"
