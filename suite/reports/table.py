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
from ibpbench.suite.reports import escaping

FORMATS = ("table", "markdown", "latex", "csv", "html")
PAGE_WIDTH = 120

_FIGURE = re.compile(r"[-+<>≤≥~ ]*(\d|\.\d|inf\b|nan\b|$)")


@dataclass(frozen=True)
class Table:
    """Rows of cells under headers. Every cell is shown as `str` gives it, and None as empty.

    Nothing is parsed as a number or as markup. A column whose cells mostly begin with a number is
    aligned to the right. A newline in a header breaks it where the format can. An empty row is a
    gap between groups of rows in text, and is left out elsewhere. CSV has no `title` or `notes`.
    `spans`, if given, has a heading for each column, and equal neighbours share theirs.
    """

    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    title: str = ""
    notes: Sequence[str] = ()
    spans: Sequence[str] = ()

    def __str__(self) -> str:
        return self.render()

    def render(self, form: str = "table") -> str:
        """The table in one of `FORMATS`, with no final newline."""
        require_known("format", form, FORMATS)
        if form == "csv":
            return self._csv()
        grids = {
            "table": self._text,
            "markdown": self._markdown,
            "latex": self._latex,
            "html": self._html,
        }
        title = paragraphs([self.title] if self.title else [], form)
        return "\n\n".join(filter(None, [title, grids[form](), paragraphs(self.notes, form)]))

    def _cells(self, escape: Callable[[str], str]) -> list[list[str]]:
        return [["" if c is None else escape(str(c)) for c in row] for row in self.rows if row]

    def _tabulate(self, rows: list[list[str]], headers: Sequence[str], style: str) -> str:
        blank = [""] * len(self.headers)
        alignments = [_alignment(column) for column in zip(blank, *self._cells(str), strict=True)]
        rows = rows or [blank]
        return tabulate(rows, headers, style, disable_numparse=True, colalign=alignments)

    def _flat_headers(self, escape: Callable[[str], str]) -> list[str]:
        pairs = zip_longest(self.spans, self.headers, fillvalue="")
        return [escape(" ".join(filter(None, pair)).replace("\n", " ")) for pair in pairs]

    def _runs_of_spans(self) -> list[tuple[str, int]]:
        return [(span, len(list(run))) for span, run in groupby(self.spans)]

    def _text(self) -> str:
        # Headers go in as rows: tabulate would pad each by two columns, which wide tables miss.
        stacks = [header.split("\n")[::-1] for header in self.headers]
        heads = [list(map(escaping.plain, row)) for row in zip_longest(*stacks, fillvalue="")][::-1]
        body = self._cells(escaping.plain)
        widths = [max(map(len, column)) for column in zip(*heads, *body, strict=True)]
        above = self._span_lines(widths)
        rule = ["-" * width for width in widths]
        lines = self._tabulate([*heads, rule, *body], (), "plain").split("\n")
        rest = iter(lines[len(heads) + 1 :])
        shown = [next(rest) if row else "" for row in self.rows]
        return "\n".join(line.rstrip() for line in [*above, *lines[: len(heads) + 1], *shown])

    def _span_lines(self, widths: list[int]) -> list[str]:
        """The lines above the headers. `widths` grow where a heading needs the room."""
        stacks, start = [], 0
        for span, count in self._runs_of_spans():
            lines = list(map(escaping.plain, span.split("\n")))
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

    def _markdown(self) -> str:
        escape = escaping.markdown
        return self._tabulate(self._cells(escape), self._flat_headers(escape), "pipe")

    def _latex(self) -> str:
        headers = list(map(_stacked, self.headers))
        grid = self._tabulate(self._cells(escaping.latex), headers, "latex_raw")
        above = " & ".join(
            rf"\multicolumn{{{count}}}{{c}}{{{_stacked(span)}}}"
            for span, count in self._runs_of_spans()
        )
        return grid.replace("\\hline\n", f"\\hline\n {above} \\\\\n", 1) if above else grid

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


def _broken(heading: str) -> str:
    return "<br>".join(map(_html, heading.split("\n")))


def _stacked(heading: str) -> str:
    lines = r"\\".join(map(escaping.latex, heading.split("\n")))
    return rf"\shortstack{{{lines}}}" if "\n" in heading else lines


def _alignment(column: Sequence[str]) -> str:
    filled = [cell for cell in column if cell]
    return "right" if 2 * sum(map(bool, map(_FIGURE.match, filled))) > len(filled) else "left"
