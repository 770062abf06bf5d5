"""Prose from Google, NumPy and Sphinx docstrings. It is best effort, and never fails a derivation."""

import inspect
import re

from msgspec import Struct

_HAS_SECTIONS = re.compile(r"^\s*(?:[:@]\w|---|\w[\w ]*:[ \t]*$)", re.MULTILINE)
_GOOGLE_HEADER = re.compile(r"(?:Args|Arguments|Parameters|Params|Attributes):[ \t]*\n")


class Prose(Struct, frozen=True):
    description: str | None = None
    parameters: dict[str, str] = {}


def read_docstring(docstring: object) -> Prose:
    if not isinstance(docstring, str):
        return Prose()
    text = inspect.cleandoc(docstring)
    if not _HAS_SECTIONS.search(text):
        return Prose(text.strip() or None)
    import docstring_parser

    if header := _GOOGLE_HEADER.match(text):
        # With a header on the opening line, dedenting leaves its entries level with it.
        entries, gap, rest = text[header.end() :].partition("\n\n")
        text = header[0] + re.sub(r"(?m)^", "    ", entries) + gap + rest
    try:
        # The parser dedents again, ignoring the first line; an empty one makes that harmless.
        parsed = docstring_parser.parse("\n" + re.sub(r"(?m)^Keyword Arg(?:ument)?s:", "Args:", text))
    except Exception:
        return Prose(text)
    parameters: dict[str, str] = {}
    names: list[str] = []
    for entry in parsed.params:
        words = " ".join((entry.description or "").split())
        listed = [name.strip(" *`") for name in entry.arg_name.split(",")]
        if all(name.isidentifier() for name in listed):
            names = listed
            parameters.update(dict.fromkeys(names, words))
        else:  # A wrapped line that has a colon and no extra indent.
            parameters.update({name: f"{parameters[name]} {entry.args[-1]}: {words}" for name in names})
    return Prose((parsed.description or "").strip() or None, parameters)
