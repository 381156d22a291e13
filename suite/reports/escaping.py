"""Keep users' text as text in a terminal, Markdown, LaTeX and spreadsheets."""

import re

from ibpbench.text import plain

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?%?|-")
_LATEX = str.maketrans(
    {
        **{sign: "\\" + sign for sign in "&%$#_{}"},
        **{sign: "{" + sign + "}" for sign in "[]*"},  # each could extend the `\\` before it
        **{sign: f"${sign}$" for sign in "<>|"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "ε": r"$\varepsilon$",
        "λ": r"$\lambda$",
        "α": r"$\alpha$",
        "×": r"$\times$",
        "Ω": r"$\Omega$",
        "⁴": r"$^4$",
        "δ": r"$\delta$",
        "κ": r"$\kappa$",
        "ξ": r"$\xi$",
        "±": r"$\pm$",
        "≤": r"$\le$",
        "≥": r"$\ge$",
        "∞": r"$\infty$",
        "ᵀ": r"$^\top$",
    }
)


def markdown(text: str) -> str:
    """`text` with no emphasis, link, tag, formula or cell boundary in it."""
    return _MARKDOWN.sub(r"\\\g<0>", plain(text))


def latex(text: str) -> str:
    """`text` with no command in it, and our own symbols in a form that pdfLaTeX knows."""
    return plain(text).translate(_LATEX)


def spreadsheet(text: str) -> str:
    """`text`, after an apostrophe if a spreadsheet would take it for a formula."""
    text = plain(text)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return "'" + text if is_formula else text
