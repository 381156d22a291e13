"""The flags with which every command chooses its data."""

import argparse

from ibpbench.datasets.dataset import Dataset
from ibpbench.datasets.load import NAMED, load_dataset
from ibpbench.datasets.options import OPTION_CHECKS

DATA_FLAGS = ("data", *OPTION_CHECKS)


def add_data_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags. Each defaults to None, so that an experiment file can supply it."""
    group = parser.add_argument_group("data")
    group.add_argument(
        "--data",
        metavar="SOURCE",
        help=f"{', '.join(NAMED)}, a folder of IDX, CIFAR-10 or .npy files, or a .npz or CSV file",
    )
    group.add_argument(
        "--classes",
        nargs="+",
        metavar="LABEL",
        help="keep these classes, in this order; of two, the first is +1 (default: all, sorted)",
    )
    group.add_argument(
        "--limit",
        type=int,
        metavar="N",
        help="keep the first N examples of each split, after choosing the classes; "
        "of data sorted by class, the first of each class, in proportion",
    )
    group.add_argument(
        "--scale",
        type=float,
        metavar="S",
        help="divide the values by S; 1 keeps them as they are (default: 255 for pixels)",
    )
    group = parser.add_argument_group(
        "CSV files", "A COLUMN is its name, its number from 1, 'first' or 'last'."
    )
    group.add_argument("--label-column", metavar="COLUMN", help="the column with the labels")
    group.add_argument(
        "--header-row", metavar="N", help="the header's line in the file, from 1, or 'none'"
    )
    group.add_argument("--drop-columns", nargs="+", metavar="COLUMN", help="leave these out")
    group.add_argument(
        "--keep-columns",
        nargs="+",
        metavar="COLUMN",
        help="read these as values, though they look like an index",
    )


def load_from_options(
    args: argparse.Namespace, split: str | None = "train", *, default_limit: int | None = None
) -> Dataset:
    """The examples that the flags choose from a `split`, which is as `load_dataset` takes it."""
    options = {name: getattr(args, name) for name in OPTION_CHECKS}
    if args.limit is None:
        options["limit"] = default_limit
    return load_dataset("mnist-2v5" if args.data is None else args.data, split, **options)
