"""The `search` tool returns a retriever's best passages, one to a line."""

from collections.abc import Callable
from dataclasses import dataclass

from tools.base import CallFailed, ToolResult, report_failure
from tools.settings import SearchSettings

_MAX_QUERY_CHARS = 400
_MAX_TITLE_CHARS = 150


@dataclass(frozen=True)
class Passage:
    title: str  # It may be empty.
    text: str


def split_contents(contents: str) -> Passage:
    """Split FlashRAG's and Search-R1's layout, whose first line is a title that may be in quotes."""
    title, newline, text = contents.strip().partition("\n")
    if not newline or len(title) > _MAX_TITLE_CHARS:
        return Passage("", contents.strip())
    title = title.strip()
    return Passage(title[1:-1] if title[0] == title[-1] == '"' else title, text.strip())


# A retriever takes a query and a count, and returns at most that many passages, best first.
Retriever = Callable[[str, int], list[Passage]]


class SearchTool:
    name = "search"
    description = "looks a phrase up and returns the passages that match it best"

    def __init__(self, retriever: Retriever, settings: SearchSettings) -> None:
        self._retriever, self._settings = retriever, settings

    def passages(self, query: str) -> list[Passage]:
        """Return the `top_k` best passages at their full length."""
        return self._retriever(" ".join(query.split())[:_MAX_QUERY_CHARS], self._settings.top_k)

    def __call__(self, argument: str) -> ToolResult:
        if not argument.strip():
            return ToolResult("The query is empty.", "error")
        try:
            passages = self.passages(argument)
        except CallFailed as error:
            if error.status == "failed":
                report_failure(self.name, str(error))
            return ToolResult(str(error), error.status)
        lines = []
        for rank, passage in enumerate(passages, 1):
            title = f"[{_shorten(passage.title, _MAX_TITLE_CHARS)}] " if passage.title and self._settings.titles else ""
            lines.append(f"Page {rank}: {title}{_shorten(passage.text, self._settings.max_chars)}".rstrip())
        return ToolResult("\n".join(lines) or "Nothing was found.")


def _shorten(text: str, limit: int) -> str:
    """Shorten text to one line, cutting between words where that is possible."""
    text = " ".join(text.split())
    if len(text) <= limit:
        return text
    space = text.rfind(" ", limit // 2, limit + 1)
    return text[: space if space > 0 else limit]
