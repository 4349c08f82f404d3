"""Decode text files, as editors and spreadsheets save them."""

from pathlib import Path

from dnnfl_fast.errors import InputError

_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *("cp1252", "gb18030", "big5hkscs", "cp932", "cp949"),
)


def detect_encoding(data: bytes) -> str | None:
    """Return the most likely of the supported encodings, or None if none decodes `data`."""
    import chardet

    return chardet.detect(
        data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1, no_match_encoding=None
    )["encoding"]


def read_text(path: Path) -> str:
    """Decode a file in UTF-8, UTF-16, Windows-1252 or an East Asian Windows code page.

    Every line ending becomes "\\n".
    """
    message = f"{path} is not text in a supported encoding: save it in UTF-8"
    if (encoding := detect_encoding(path.read_bytes())) is None:
        raise InputError(message)
    try:
        text = path.read_text(encoding)
    except UnicodeDecodeError as error:
        raise InputError(f"{message} ({error})") from error
    if "\0" in text:
        raise InputError(f"{path} is not text: it contains a NUL character")
    return text


def read_lines(path: Path) -> list[str]:
    """Return the non-blank lines, without surrounding whitespace."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]
