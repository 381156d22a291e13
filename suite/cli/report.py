"""`ibpbench report`: saved runs as a table, as data, or as a web page."""

import argparse
import io
import sys
from pathlib import Path

from ibpbench.errors import InputError
from ibpbench.suite.runs.record import RunRecord

FORMATS = ("table", "markdown", "latex", "csv", "json", "html")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the folders, --format, --where and --out."""
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="DIR", help="folders that `ibpbench sweep` wrote"
    )
    parser.add_argument(
        "--format",
        choices=FORMATS,
        default="table",
        help="csv and json list every run; html writes a page and its figures (default: table)",
    )
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="report only the runs with this setting, such as lr=10; may be repeated",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="where html is written (default: the first DIR/report)",
    )


def run(args: argparse.Namespace) -> int:
    """Print the report or, for html, the path of the page."""
    from ibpbench.suite.reports.selection import select
    from ibpbench.suite.runs.store import read_records

    if args.out and args.format != "html":
        raise InputError(f"--out is for --format html: {args.format} is printed, so use > FILE")
    records = [record for folder in args.folders for record in read_records(folder)]
    if args.format not in ("table", "html") and isinstance(sys.stdout, io.TextIOWrapper):
        # These are bound for files, which Windows would write in a code page that lacks ε.
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    print(_report(select(records, args.where), args))
    return 0


def _report(records: list[RunRecord], args: argparse.Namespace) -> str:
    from ibpbench.suite.reports import export, summary

    if args.format == "html":
        from ibpbench.suite.reports.page import write_page

        return str(write_page(records, args.out or args.folders[0] / "report"))
    if args.format == "json":
        return export.json_text(records)
    if args.format == "csv":
        return export.csv_text(records)
    return summary.convergence_text(records, args.format)
