"""A table as a booktabs `tabular`, whose headings may span columns."""

from collections.abc import Sequence

from ibpbench.suite.reports.escaping import latex

# The digits of Computer Modern that fit in 5.5 inches, the width of the text at NeurIPS and ICLR.
SIZES = {"normalsize": 79, "small": 85, "footnotesize": 92, "scriptsize": 98}
_WITHOUT_BOOKTABS = (
    r"\ifdefined\toprule\else\let\toprule\hline\let\midrule\hline\let\bottomrule\hline"
    r"\def\cmidrule(#1)#2{}\fi"
)


def digits(text: str) -> float:
    """About how many digits would be as wide as `text`."""
    return len(text) + 0.55 * sum(c.isupper() or c in "%±#=×+<>m" for c in text)


def tabular(
    spans: Sequence[tuple[str, int]],
    headers: Sequence[str],
    rows: Sequence[Sequence[str]],
    alignments: str,
    size: str,
) -> str:
    """The table in a group of its own. `spans` are headings, each with its number of columns."""
    head, rules, start = [_line(list(map(_stacked, headers)))], [], 1
    for span, count in spans:
        rules += [rf"\cmidrule(lr){{{start}-{start + count - 1}}}"] if span else []
        start += count
    if rules:
        above = [rf"\multicolumn{{{count}}}{{c}}{{{_stacked(span)}}}" for span, count in spans]
        head[:0] = _line(above), " ".join(rules)
    return "\n".join([
        _WITHOUT_BOOKTABS,
        rf"\smallskip{{\{size}\setlength{{\tabcolsep}}{{4pt}}\noindent",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        *head,
        r"\midrule",
        *(_line(list(map(_cell, row))) for row in rows),
        r"\bottomrule",
        r"\end{tabular}\par}\smallskip",
    ])  # fmt: skip


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _cell(text: str) -> str:
    """A leading hyphen before a digit is a minus sign."""
    return "$-$" + latex(text[1:]) if text[:1] == "-" and text[1:2].isdigit() else latex(text)


def _stacked(heading: str) -> str:
    lines = r"\\".join(map(latex, heading.split("\n")))
    return (
        rf"\begin{{tabular}}[b]{{@{{}}c@{{}}}}{lines}\end{{tabular}}" if "\n" in heading else lines
    )
