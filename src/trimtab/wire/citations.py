"""Each dialect's citations as `Citation`s, placed in the turn's text.

They only add to a reply, so a member of the wrong type is passed over and never fails it.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from trimtab.core.messages import Citation
from trimtab.wire.limits import MAX_CITATIONS, MAX_EVENT_BYTES, BadReply, too_large


def gathered(*citations: Iterable[Citation]) -> tuple[Citation, ...]:
    """The citations, without repeats or those that name nothing. Raises `BadReply` past the limits."""
    found = list(islice(chain(*citations), MAX_CITATIONS + 1))
    if len(found) > MAX_CITATIONS:
        raise BadReply(f"it has more than the limit of {MAX_CITATIONS:,} citations")
    # One source can be cited many times, and is stored with each.
    sizes = [len(each.url or "") + len(each.title or "") + len(each.quote or "") for each in found]
    if sum(sizes) > MAX_EVENT_BYTES:
        raise too_large("the size of its citations", MAX_EVENT_BYTES)
    return tuple(dict.fromkeys([each for each, size in zip(found, sizes, strict=True) if size]))


def of_block(citations: object, start: int, end: int) -> Iterator[Citation]:
    """Messages puts them on the text block that they support."""
    for each in _objects(citations):
        title = _text(each, "title", "document_title")
        if title is None and type(index := each.get("document_index")) is int:
            title = f"Document {index + 1}"
        span = _span(start, end, end)
        yield Citation(_text(each, "url", "source"), title, _text(each, "cited_text"), *span)


def of_texts(entries: list[dict[str, Any]]) -> Iterator[Citation]:
    """Responses and Chat annotate each piece of the turn's text, and count characters within that piece."""
    offset = 0
    for entry in entries:
        length = len(entry.get("text") or "")
        for each in _objects(entry.get("annotations")):
            each = _object(each, "url_citation") or each
            span = _span(each.get("start_index"), each.get("end_index"), length, offset)
            title = _text(each, "title", "filename", "file_id")
            yield Citation(_text(each, "url"), title, _text(each, "content"), *span)
        offset += length


def of_urls(urls: object, results: object) -> Iterator[Citation]:
    """Perplexity lists addresses in the order of the text's [1], [2], and describes them apart."""
    titles = {_text(each, "url"): _text(each, "title") for each in _objects(results)}
    for url in urls if isinstance(urls, list) else titles:
        if isinstance(url, str):
            yield Citation(url, titles.get(url))


def of_grounding(reports: list[Any], text: str) -> Iterator[Citation]:
    """Gemini lists sources, then passages that point into that list, which runs on through a stream."""
    sources, supports = [], []
    for report in _objects(reports):
        supports += _objects(report.get("groundingSupports"))
        for chunk in _objects(report.get("groundingChunks")):
            about = next(iter(_objects(list(chunk.values()))), {})  # Under `web`, `maps` and so on.
            title = _text(about, "title", "fileSearchStore")
            sources.append((_text(about, "uri", "sourceUri"), title, _text(about, "text")))
    cited, data = set(), text.encode()
    for support in supports[: MAX_CITATIONS + 1]:
        indices = support.get("groundingChunkIndices")
        span = _passage(_object(support, "segment"), text, data)
        for index in indices if isinstance(indices, list) else ():
            if type(index) is int and 0 <= index < len(sources):
                cited.add(sources[index])
                yield Citation(*sources[index], *span)
    yield from (Citation(*source) for source in sources if source not in cited)
    for report in _objects(reports):  # Works that the text recites. Vertex has its own name for the list.
        for each in _objects(report.get("citationSources") or report.get("citations")):
            yield Citation(_text(each, "uri"), _text(each, "title"))


def _passage(segment: dict[str, Any], text: str, data: bytes) -> tuple[int | None, int | None]:
    """Where a segment is in the text. Its byte offsets can be wrong, so its own words are preferred."""
    start, end = _span(segment.get("startIndex", 0), segment.get("endIndex"), len(data))
    counted = "" if start is None else data[start:end].decode(errors="ignore")
    words = _text(segment, "text") or counted
    at = len(data[:start].decode(errors="ignore")) if words == counted else text.find(words)
    return _span(at, at + len(words), len(text))


def _span(start: object, end: object, length: int, offset: int = 0) -> tuple[int | None, int | None]:
    if type(start) is int and type(end) is int and 0 <= start < end <= length:
        return offset + start, offset + end
    return None, None


def _objects(value: object) -> list[dict[str, Any]]:
    return [each for each in value if type(each) is dict] if type(value) is list else []


def _object(holder: dict[str, Any], key: str) -> dict[str, Any]:
    return value if type(value := holder.get(key)) is dict else {}


def _text(holder: dict[str, Any], *keys: str) -> str | None:
    return next((value for key in keys if type(value := holder.get(key)) is str and value), None)
