"""One table type for every command, as text, Markdown, LaTeX, CSV or HTML."""

import csv
import io
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest

from tabulate import tabulate

from ibpbench.errors import require_known
from ibpbench.suite.render import escaping
from ibpbench.text import plain

FORMATS = ("table", "markdown", "latex", "csv", "html")
PAGE_WIDTH = 120
_WIDEST_TEXT = PAGE_WIDTH + 8  # a little over reads better than a second table of one column
# The digits of Computer Modern that fit in 5.5 inches, the width of the text at NeurIPS and ICLR.
_LATEX_SIZES = {"normalsize": 79, "small": 85, "footnotesize": 92, "scriptsize": 98}
# Then it is scaled to the line, or set in the least type if graphicx is not loaded.
_SCALED = r"ifdefined\resizebox\footnotesize\else\tiny\def\resizebox#1#2{}\fi"
_LATEX_SIZES[_SCALED] = 130
_WITHOUT_BOOKTABS = (
    r"\ifdefined\toprule\else\let\toprule\hline\let\midrule\hline\let\bottomrule\hline"
    r"\def\cmidrule(#1)#2{}\fi"
)
_FIGURE = re.compile(r"[-+<>≤≥~ ]*(\d|\.\d|inf\b|nan\b|$)")


@dataclass(frozen=True)
class Table:
    """Rows of cells under headers. Every cell is shown as `str` gives it, and None as empty.

    Nothing is parsed as a number or as markup. A column whose cells mostly begin with a number is
    aligned to the right. A newline in a header breaks it where the format can. CSV has no `title`
    or `notes`. `spans` are lines above the headers, which equal neighbours share in LaTeX.
    The first `labels` columns name a row, and text has a gap where any but the last of them
    changes. If it is given, a table too wide for the page is cut into parts that repeat them.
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
            text, escape = io.StringIO(), escaping.spreadsheet
            rows = [[escape(" ".join(lines)) for lines in self._headings()], *self._cells(escape)]
            csv.writer(text, lineterminator="\n").writerows(rows)
            return text.getvalue().removesuffix("\n")
        if form == "table":
            grids = [part._text() for part in self._parts(len, _WIDEST_TEXT)]
        elif form == "latex":  # in the largest type that fits, or else in parts
            table = replace(self, labels=1) if self.labels is None else self  # a page cannot scroll
            sized = {size: table._parts(_digits, room) for size, room in _LATEX_SIZES.items()}
            size = next((size for size in sized if len(sized[size]) == 1), "scriptsize")
            grids = [_WITHOUT_BOOKTABS, *(part._latex(size) for part in sized[size])]
        elif form == "markdown":
            headers = [escaping.markdown(" ".join(lines)) for lines in self._headings()]
            grids = [self._tabulate(self._cells(escaping.markdown), headers, "pipe")]
        else:
            grids = [part._html() for part in self._parts(len, _WIDEST_TEXT)]
        title = paragraphs([self.title] if self.title else [], form)
        return "\n\n".join(filter(None, [title, *grids, paragraphs(self.notes, form)]))

    def _headings(self) -> list[list[str]]:
        """The lines above each column."""
        pairs = zip_longest(self.spans, self.headers, fillvalue="")
        return ["\n".join(filter(None, pair)).split("\n") for pair in pairs]

    def _cells(self, escape: Callable[[str], str]) -> list[list[str]]:
        return [["" if cell is None else escape(str(cell)) for cell in row] for row in self.rows]

    def _tabulate(self, rows: list[list[str]], headers: Sequence[str], style: str) -> str:
        blank = [""] * len(self.headers)
        sides = [_alignment(column) for column in zip(blank, *self._cells(str), strict=True)]
        return tabulate(rows or [blank], headers, style, disable_numparse=True, colalign=sides)

    def _parts(self, length: Callable[[str], float], room: float) -> list["Table"]:
        """Tables that share out the columns, each within `room` as `length` measures it."""
        if self.labels is None:
            return [self]
        columns = zip(self._headings(), *self._cells(str), strict=True)
        widths = [2 + max(map(length, [*heading, *cells])) for heading, *cells in columns]
        parts = [labels := list(range(self.labels))]
        for column in range(self.labels, len(widths)):
            if parts[-1] != labels and sum(widths[i] for i in [*parts[-1], column]) > room:
                parts.append(labels)
            parts[-1] = [*parts[-1], column]
        return list(map(self._only, parts))

    def _only(self, columns: Sequence[int]) -> "Table":
        lines = self.headers, self.spans, *self._cells(str)
        headers, spans, *rows = ([line[i] for i in columns if line] for line in lines)
        return Table(headers, rows, spans=spans, labels=self.labels)

    def _text(self) -> str:
        # Headers go in as rows: tabulate would pad each by two columns, which wide tables miss.
        upwards = zip_longest(*(lines[::-1] for lines in self._headings()), fillvalue="")
        heads, body = [list(map(plain, row)) for row in upwards][::-1], self._cells(plain)
        rule = ["-" * max(map(len, column)) for column in zip(*heads, *body, strict=True)]
        blocks = [
            list(same) for _, same in groupby(body, lambda row: row[: (self.labels or 1) - 1])
        ]
        gap = [[""] * len(rule)] * (len(blocks) < len(body))
        body = [row for block in blocks for row in (*gap, *block)][len(gap) :]
        return self._tabulate([*heads, rule, *body], (), "plain")

    def _html(self) -> str:
        headers = ["<br>".join(map(escaping.html, lines)) for lines in self._headings()]
        return self._tabulate(self._cells(escaping.html), headers, "unsafehtml")

    def _latex(self, size: str) -> str:
        headers = [_stacked(header.split("\n")) for header in self.headers]
        cells = self._cells(lambda cell: _stacked(_latex_lines(cell), "t", "r"))
        grid = self._tabulate(cells, headers, "latex_raw")
        begin, head, body, end = re.sub(" +", " ", grid).split(r"\hline")
        above = _multicolumns(self.spans) if any(self.spans) else ""
        grid = rf"{begin}\toprule{above}{head}\midrule{body}\bottomrule{end}"
        grid = rf"\resizebox{{\linewidth}}{{!}}{{{grid}}}" if size == _SCALED else grid
        return rf"\smallskip{{\{size}\setlength{{\tabcolsep}}{{4pt}}\noindent{grid}\par}}\smallskip"


def paragraphs(texts: Sequence[str], form: str = "table") -> str:
    """Sentences in any of `FORMATS` but CSV, each item a paragraph."""
    if form == "table":
        wrapper = textwrap.TextWrapper(
            PAGE_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
        return "\n".join(wrapper.fill(plain(text)) for text in texts)
    if form == "html":
        return "\n".join(f"<p>{escaping.html(text)}</p>" for text in texts)
    if form == "latex":
        return "\n".join(rf"{{\footnotesize\noindent {escaping.latex(t)}\par}}" for t in texts)
    return "\n\n".join(map(escaping.markdown, texts))


def percent(share: float) -> str:
    """A fraction as a percentage that reads 0% or 100% only if it is exactly that."""
    if share in (0, 1):
        return f"{share:.0%}"
    text = f"{share:.2%}"
    return {"0.00%": "<0.01%", "100.00%": ">99.99%", "nan%": "nan"}.get(text, text)


def _alignment(column: Sequence[str]) -> str:
    filled = [cell for cell in column if cell]
    return "right" if 2 * sum(map(bool, map(_FIGURE.match, filled))) > len(filled) else "left"


def _digits(text: str) -> float:
    """About how many digits LaTeX would set as wide as `text`."""
    lines = _latex_lines(text)
    return max(
        len(line) + 0.55 * sum(c.isupper() or c in "%±#=×+<>m" for c in line) for line in lines
    )


def _latex_lines(cell: str) -> list[str]:
    """A remark on a figure, such as "(2 of 3 runs)", goes below it, lest it widen the column."""
    return re.split(r" (?=\()", cell, maxsplit=1) if _FIGURE.match(cell) else [cell]


def _multicolumns(spans: Sequence[str]) -> str:
    cells, rules = [], ""
    for span, same in groupby(range(len(spans)), spans.__getitem__):
        columns = [index + 1 for index in same]
        heading = _stacked(span.split("\n"))
        cells.append(rf"\multicolumn{{{len(columns)}}}{{c}}{{{heading}}}")
        rules += rf"\cmidrule(lr){{{columns[0]}-{columns[-1]}}}" if span else ""
    return "\n" + " & ".join(cells) + rf" \\ {rules}"


def _stacked(lines: Sequence[str], baseline: str = "b", side: str = "c") -> str:
    text = r"\\".join(map(escaping.latex, lines))
    begin = rf"\begin{{tabular}}[{baseline}]{{@{{}}{side}@{{}}}}"
    return rf"{begin}{text}\end{{tabular}}" if len(lines) > 1 else text
