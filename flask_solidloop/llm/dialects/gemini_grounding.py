"""Reads what Gemini says, beside a reply's parts, of its searches and sources."""

from collections.abc import Iterator

from flask_solidloop.llm.chat import Citation, ProviderCall
from flask_solidloop.llm.dialect import JSON
from flask_solidloop.llm.provider_tools import readable


class Grounding:
    """A stream's chunks add to it, and their indices count through all of them."""

    def __init__(self) -> None:
        self.queries: dict[str, None] = {}
        self._sources: list[JSON] = []
        self._supports: list[JSON] = []
        self._fetched: list[JSON] = []

    def add(self, candidate: JSON) -> None:
        metadata = candidate.get("groundingMetadata") or {}
        self.queries |= dict.fromkeys(filter(None, metadata.get("webSearchQueries") or ()))
        # A chunk has one key, which names its kind: `web`, `retrievedContext`, `maps`.
        chunks = metadata.get("groundingChunks") or ()
        self._sources += (next(iter(chunk.values())) if chunk else {} for chunk in chunks)
        self._supports += metadata.get("groundingSupports") or ()
        self._fetched += (candidate.get("urlContextMetadata") or {}).get("urlMetadata") or ()
        for cited in (candidate.get("citationMetadata") or {}).values():
            self._sources += cited or ()

    def calls(self) -> Iterator[ProviderCall]:
        if self.queries:
            yield ProviderCall("google_search", readable({"queries": list(self.queries)}))
        if self._fetched:
            yield ProviderCall("url_context", output=readable(self._fetched))
        if passages := [source for source in self._sources if "text" in source]:
            yield ProviderCall("file_search", output=readable(passages))

    def citations(self, text: str) -> Iterator[Citation]:
        """One for each source of each passage, and one for each source that no passage names."""
        unused = dict(enumerate(self._sources))
        for support in self._supports:
            span = _span(text, support.get("segment") or {})
            for index in support.get("groundingChunkIndices") or ():
                if index < len(self._sources):
                    unused.pop(index, None)
                    yield _citation(self._sources[index], *span)
        yield from (_citation(source, None, None) for source in unused.values())


def _span(text: str, segment: JSON) -> tuple[int | None, int | None]:
    """Google counts bytes, and from the start of one part, so the passage's own text decides."""
    passage = segment.get("text") or ""
    earliest = (segment.get("startIndex") or 0) // 4
    start = len(text.encode()[: segment.get("startIndex") or 0].decode(errors="ignore"))
    if not text.startswith(passage, start):
        start = text.find(passage, earliest)
    return (start, start + len(passage)) if passage and start >= 0 else (None, None)


def _citation(source: JSON, start: int | None, end: int | None) -> Citation:
    return Citation(source.get("uri"), source.get("title"), source.get("text"), None, start, end)
