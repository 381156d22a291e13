"""Putting the tables in their places."""

import re

from results.tables import tables

_PLACE = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def with_current_tables(page: str) -> str:
    """`page` with each table between its two comments made anew from the saved runs."""
    current = tables()
    return _PLACE.sub(lambda m: f"{m[1]}{current[m[2]].render('markdown')}\n\n{m[3]}", page)
