"""Reads the code out of the README and the manual."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    source: str

    @property
    def file_name(self):
        """A block that is a file, or the next part of one, starts with a comment that names it."""
        named = re.match(r"# ([\w/]+\.py)\b", self.source)
        return named and named[1]

    def compile(self):
        """Its tracebacks point at the page's own lines."""
        return compile("\n" * self.line + self.source, str(self.page), "exec")


def blocks(page, language):
    return [
        Block(ROOT / page, token.map[0] + 1, token.content)
        for token in MarkdownIt().parse((ROOT / page).read_text())
        if token.type == "fence" and token.info.strip() == language
    ]


def save_files(page, folder):
    """Types the page's Python into the files that it names."""
    for block in blocks(page, "python"):
        assert block.file_name, f"{page}:{block.line} does not say which file it belongs in"
        target = folder / block.file_name
        target.parent.mkdir(exist_ok=True)
        with target.open("a") as file:
            file.write(f"{block.source}\n\n")
