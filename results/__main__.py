"""`make results`: rewrite the tables of docs/results.md, and draw its figures."""

from pathlib import Path

from results.figures import figures
from results.page import with_current_tables

DOCS = Path(__file__).parents[1] / "docs"

page = DOCS / "results.md"
page.write_text(with_current_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
for name, figure in figures().items():
    figure.savefig(DOCS / "figures" / f"{name}.png", dpi=110)
