"""Prose from Google, NumPy and Sphinx docstrings. It is best effort, and never fails a derivation.

Only the sections on parameters, results and exceptions are taken out. All other text is guidance for the
model and stays as written, which is why this is no general parser: those drop what they cannot classify.
"""

import inspect
import re

from msgspec import Struct

from trimtab.core.text import well_formed

_PARAMETERS = r"(?:keyword |other )?(?:args|arguments|parameters|params)|attributes"
_HEADER = re.compile(rf"(?i)[ ]*(?:(?P<parameters>{_PARAMETERS})|returns?|yields?|raises?)(?P<colon>:?)")
_UNDERLINE = re.compile(r" *-{3,}")
_GOOGLE_ENTRY = re.compile(r"(?:[-*] )?[*`]*(?P<names>\w+)[*`]* *(?:\(.*?\))? *(?::| - )(?P<words>.*)")
_NUMPY_ENTRY = re.compile(r"\**(?P<names>\w+(?:, *\w+)*)(?: *:.*)?(?P<words>)")
_SPHINX_ENTRY = re.compile(r":(?:param|parameter|arg|argument|key|keyword|i?var) (?:[^:]* )?(\w+):(.*)")
_SPHINX_OTHER = re.compile(r":(?:type|vartype|returns?|rtype|raises?|yields?)\b[^:]*:")


class Prose(Struct, frozen=True):
    description: str | None = None
    parameters: dict[str, str] = {}


def read_docstring(docstring: object) -> Prose:
    if not isinstance(docstring, str):
        return Prose()
    lines = [line.rstrip() for line in inspect.cleandoc(well_formed(docstring)).split("\n")]
    kept: list[str] = []
    parameters: dict[str, str] = {}
    position = 0
    while position < len(lines):
        line, start = lines[position], position + 1
        header = _HEADER.fullmatch(line)
        underlined = _is_underlined(lines, position)
        if header and (underlined or header["colon"]):
            start += underlined
            position = _section_end(lines, start, _indent(line), underlined)
            if header["parameters"]:
                parameters |= _entries(lines[start:position], _NUMPY_ENTRY if underlined else _GOOGLE_ENTRY)
        elif (entry := _SPHINX_ENTRY.fullmatch(line.lstrip())) or _SPHINX_OTHER.match(line.lstrip()):
            position = start
            while position < len(lines) and lines[position].lstrip()[:1] not in ("", ":"):
                position += 1
            if entry:
                parameters[entry[1]] = " ".join([entry[2], *lines[start:position]])
        else:
            kept.append(line)
            position = start
    description = re.sub(r"\n{3,}", "\n\n", "\n".join(kept)).strip()
    return Prose(description or None, {name: " ".join(words.split()) for name, words in parameters.items()})


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _is_underlined(lines: list[str], position: int) -> bool:
    return position + 1 < len(lines) and _UNDERLINE.fullmatch(lines[position + 1]) is not None


def _section_end(lines: list[str], start: int, margin: int, underlined: bool) -> int:
    """The first line back at the header's margin that is not one of its entries."""
    indented = not underlined and start < len(lines) and _indent(lines[start]) > margin
    for position in range(start, len(lines)):
        line = lines[position]
        if not line or _indent(line) > margin:
            continue
        after_gap = position > start and not lines[position - 1]
        is_header = _is_underlined(lines, position) or (line.endswith(":") and _HEADER.fullmatch(line))
        if indented or is_header or (after_gap and not (underlined and _NUMPY_ENTRY.fullmatch(line))):
            return position
    return len(lines)


def _entries(lines: list[str], pattern: re.Pattern[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    names: list[str] = []
    margin = next((_indent(line) for line in lines if line), 0)
    for line in lines:
        # A deeper line continues the entry above it, even if it has a colon.
        if _indent(line) <= margin and (entry := pattern.fullmatch(line.lstrip())):
            names = re.findall(r"\w+", entry["names"])
            found |= dict.fromkeys(names, entry["words"])
        else:
            found |= {name: f"{found[name]} {line}" for name in names}
    return found
