"""One table type for every command, as text, Markdown, LaTeX, CSV or HTML."""

import csv
import html
import io
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest

from tabulate import tabulate

from ibpbench.errors import require_known
from ibpbench.suite.reports import escaping, latex
from ibpbench.text import plain

FORMATS = ("table", "markdown", "latex", "csv", "html")
PAGE_WIDTH = 120
_WIDEST_TEXT = PAGE_WIDTH + 6  # a little over reads better than a second table of one column
_FIGURE = re.compile(r"[-+<>≤≥~ ]*(\d|\.\d|inf\b|nan\b|$)")


@dataclass(frozen=True)
class Table:
    """Rows of cells under headers. Every cell is shown as `str` gives it, and None as empty.

    Nothing is parsed as a number or as markup. A column whose cells mostly begin with a number is
    aligned to the right. A newline in a header breaks it where the format can. CSV has no `title`
    or `notes`. `spans`, if given, has a heading for each column, and equal neighbours share theirs.
    `labels`, if given, is the number of leading columns that name a row. Text then has a gap where
    any but the last of them changes. Text and LaTeX that are too wide for a page are cut into
    several tables, which each repeat those columns.
    """

    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    title: str = ""
    notes: Sequence[str] = ()
    spans: Sequence[str] = ()
    labels: int | None = None

    def __str__(self) -> str:
        return self.render()

    def render(self, form: str = "table") -> str:
        """The table in one of `FORMATS`, with no final newline."""
        require_known("format", form, FORMATS)
        if form == "csv":
            return self._csv()
        draw = {"table": self._text, "markdown": self._markdown, "latex": self._latex}
        title = paragraphs([self.title] if self.title else [], form)
        parts = title, draw.get(form, self._html)(), paragraphs(self.notes, form)
        return "\n\n".join(filter(None, parts))

    def _pages(self, length: Callable[[str], float], room: float) -> list["Table"]:
        """Tables no wider than `room`. Columns that share a heading stay together if they can."""
        labels, spans = list(range(self.labels or 0)), self.spans or [""] * len(self.headers)
        widths = [
            2 + max(map(length, [*header.split("\n"), *cells]))
            for header, *cells in zip(self.headers, *self._cells(str), strict=True)
        ]

        def fits(columns: list[int]) -> bool:
            return room >= sum(
                max(sum(widths[i] for i in run), 2 + max(map(length, span.split("\n"))))
                for span, run in groupby(labels + columns, spans.__getitem__)
            )

        pages: list[list[int]] = [[]]
        for _, run in groupby(range(len(labels), len(spans)), lambda i: spans[i] or i):
            block = list(run)
            for piece in [block] if fits(block) else [[column] for column in block]:
                if pages[-1] and not fits(pages[-1] + piece):
                    pages.append([])
                pages[-1] += piece
        return [self._only(labels + page) for page in pages]

    def _only(self, columns: Sequence[int]) -> "Table":
        headers, spans, *rows = (
            [row[i] for i in columns if row]
            for row in (self.headers, self.spans, *self._cells(str))
        )
        return Table(headers, rows, spans=spans if any(spans) else (), labels=self.labels)

    def _alignments(self) -> list[str]:
        blank = [""] * len(self.headers)
        return [_alignment(column) for column in zip(blank, *self._cells(str), strict=True)]

    def _cells(self, escape: Callable[[str], str]) -> list[list[str]]:
        return [["" if c is None else escape(str(c)) for c in row] for row in self.rows]

    def _tabulate(self, rows: list[list[str]], headers: Sequence[str], style: str) -> str:
        rows = rows or [[""] * len(self.headers)]
        return tabulate(rows, headers, style, disable_numparse=True, colalign=self._alignments())

    def _flat_headers(self, escape: Callable[[str], str]) -> list[str]:
        pairs = zip_longest(self.spans, self.headers, fillvalue="")
        return [escape(" ".join(filter(None, pair)).replace("\n", " ")) for pair in pairs]

    def _runs_of_spans(self) -> list[tuple[str, int]]:
        return [(span, len(list(run))) for span, run in groupby(self.spans)]

    def _text(self) -> str:
        pages = [self] if self.labels is None else self._pages(len, _WIDEST_TEXT + 2)
        return "\n\n".join(page._text_page() for page in pages)

    def _text_page(self) -> str:
        # Headers go in as rows: tabulate would pad each by two columns, which wide tables miss.
        stacks = [header.split("\n")[::-1] for header in self.headers]
        heads = [list(map(plain, row)) for row in zip_longest(*stacks, fillvalue="")][::-1]
        body = self._cells(plain)
        widths = [max(map(len, column)) for column in zip(*heads, *body, strict=True)]
        above = self._span_lines(widths)
        blocks = [list(b) for _, b in groupby(body, lambda row: row[: (self.labels or 1) - 1])]
        gap = [[""] * len(widths)] * (len(blocks) < len(body))
        body = [row for block in blocks for row in (*gap, *block)][len(gap) :]
        grid = self._tabulate([*heads, ["-" * width for width in widths], *body], (), "plain")
        return "\n".join(line.rstrip() for line in [*above, *grid.split("\n")])

    def _span_lines(self, widths: list[int]) -> list[str]:
        """The lines above the headers. `widths` grow where a heading needs the room."""
        stacks, start = [], 0
        for span, count in self._runs_of_spans():
            lines = list(map(plain, span.split("\n")))
            room = sum(widths[start : start + count]) + 2 * (count - 1)
            for extra in range(max(map(len, lines)) - room):
                widths[start + extra % count] += 1
                room += 1
            stacks.append((room, lines[::-1]))
            start += count
        depth = max((len(lines) for _, lines in stacks), default=0)
        return [
            "  ".join("".join(lines[level : level + 1]).center(room) for room, lines in stacks)
            for level in reversed(range(depth))
        ]

    def _latex(self) -> str:
        """In the largest type at which it fits the page, or else in several parts."""
        for size, room in latex.SIZES.items():  # noqa: B007
            if len(pages := self._pages(latex.digits, room)) == 1:
                break
        return "\n\n".join(
            latex.tabular(
                page._runs_of_spans(),
                page.headers,
                page._cells(str),
                "".join(side[0] for side in page._alignments()),
                size,
            )
            for page in ([self] if self.labels is None else pages)
        )

    def _markdown(self) -> str:
        escape = escaping.markdown
        return self._tabulate(self._cells(escape), self._flat_headers(escape), "pipe")

    def _html(self) -> str:
        grid = self._tabulate(self._cells(_html), list(map(_broken, self.headers)), "unsafehtml")
        above = "".join(
            f'<th colspan="{count}">{_broken(span)}</th>' for span, count in self._runs_of_spans()
        )
        return grid.replace("<thead>", f"<thead>\n<tr>{above}</tr>", 1) if above else grid

    def _csv(self) -> str:
        text = io.StringIO()
        rows = [self._flat_headers(escaping.spreadsheet), *self._cells(escaping.spreadsheet)]
        csv.writer(text, lineterminator="\n").writerows(rows)
        return text.getvalue().removesuffix("\n")


def paragraphs(texts: Sequence[str], form: str = "table") -> str:
    """Sentences in any of `FORMATS` but CSV, each item a paragraph."""
    if form == "table":
        wrapper = textwrap.TextWrapper(
            PAGE_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
        return "\n".join(wrapper.fill(plain(text)) for text in texts)
    if form == "html":
        return "\n".join(f"<p>{_html(text)}</p>" for text in texts)
    if form == "latex":
        return "\n".join(
            rf"{{\footnotesize\noindent {escaping.latex(text)}\par}}" for text in texts
        )
    return "\n\n".join(map(escaping.markdown, texts))


def percent(share: float) -> str:
    """A fraction as a percentage that reads 0% or 100% only if it is exactly that."""
    if share in (0, 1):
        return f"{share:.0%}"
    text = f"{share:.2%}"
    return {"0.00%": "<0.01%", "100.00%": ">99.99%", "nan%": "nan"}.get(text, text)


def _html(text: str) -> str:
    return html.escape(plain(text))


def _broken(heading: str) -> str:
    return "<br>".join(map(_html, heading.split("\n")))


def _alignment(column: Sequence[str]) -> str:
    filled = [cell for cell in column if cell]
    return "right" if 2 * sum(map(bool, map(_FIGURE.match, filled))) > len(filled) else "left"
