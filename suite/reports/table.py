"""One table type for every command, as text, Markdown, LaTeX, CSV or HTML."""

import csv
import html
import io
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tabulate import tabulate

from ibpbench.errors import require_known
from ibpbench.suite.reports import escaping

FORMATS = ("table", "markdown", "latex", "csv", "html")
PAGE_WIDTH = 120

_FIGURE = re.compile(r"[-+<>≤≥~ ]*(\d|\.\d|inf\b|nan\b|$)")


@dataclass(frozen=True)
class Table:
    """Rows of cells under headers. Every cell is shown as `str` gives it, and None as empty.

    Nothing is parsed as a number or as markup. A column whose cells mostly begin with a number is
    aligned to the right. A newline in a header breaks it in text and HTML. An empty row is a gap
    between groups of rows in text, and is left out of the rest. CSV has no `title` or `notes`.
    """

    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    title: str = ""
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        return self.render()

    def render(self, form: str = "table") -> str:
        """The table in one of `FORMATS`, with no final newline."""
        require_known("format", form, FORMATS)
        if form == "csv":
            return self._csv()
        if form == "table":
            grid = self._grid("simple", escaping.plain, line_break="\n", gaps=True)
            grid = "\n".join(line.rstrip() for line in grid.splitlines())
        elif form == "markdown":
            grid = self._grid("pipe", escaping.markdown)
        elif form == "latex":
            grid = self._grid("latex_raw", escaping.latex)
        else:
            grid = self._grid("unsafehtml", _html, line_break="<br>")
        title = paragraphs([self.title] if self.title else [], form)
        return "\n\n".join(filter(None, [title, grid, paragraphs(self.notes, form)]))

    def _cells(self) -> list[list[str]]:
        return [["" if cell is None else str(cell) for cell in row] for row in self.rows]

    def _grid(
        self, style: str, escape: Callable[[str], str], line_break: str = " ", gaps: bool = False
    ) -> str:
        cells = self._cells()
        full = [row for row in cells if row]
        blank = [""] * len(self.headers)
        return str(
            tabulate(
                [list(map(escape, row or blank)) for row in (cells if gaps else full)] or [blank],
                [line_break.join(map(escape, header.split("\n"))) for header in self.headers],
                tablefmt=style,
                disable_numparse=True,
                colalign=[_alignment(column) for column in zip(blank, *full, strict=True)],
            )
        )

    def _csv(self) -> str:
        text = io.StringIO()
        rows = [[header.replace("\n", " ") for header in self.headers], *self._cells()]
        csv.writer(text, lineterminator="\n").writerows(
            map(escaping.spreadsheet, row) for row in rows if row
        )
        return text.getvalue().removesuffix("\n")


def paragraphs(texts: Sequence[str], form: str = "table") -> str:
    """Plain sentences in one of `FORMATS` other than CSV, each item a paragraph."""
    if form == "table":
        wrapper = textwrap.TextWrapper(
            PAGE_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
        return "\n".join(wrapper.fill(escaping.plain(text)) for text in texts)
    if form == "html":
        return "\n".join(f"<p>{_html(text)}</p>" for text in texts)
    return "\n\n".join(map(escaping.markdown if form == "markdown" else escaping.latex, texts))


def percent(share: float) -> str:
    """A fraction as a percentage that reads 0% or 100% only if it is exactly that."""
    if share in (0, 1):
        return f"{share:.0%}"
    text = f"{share:.2%}"
    return {"0.00%": "<0.01%", "100.00%": ">99.99%", "nan%": "nan"}.get(text, text)


def _html(text: str) -> str:
    return html.escape(escaping.plain(text))


def _alignment(column: Sequence[str]) -> str:
    filled = [cell for cell in column if cell]
    return "right" if 2 * sum(map(bool, map(_FIGURE.match, filled))) > len(filled) else "left"
