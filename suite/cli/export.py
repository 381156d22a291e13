"""`ibpbench export`: a model as ONNX, with VNN-LIB properties for a complete verifier."""

import argparse
import os
import warnings
from difflib import get_close_matches
from itertools import product, starmap
from pathlib import Path

from ibpbench.backends.network.networks import Net
from ibpbench.checks import positive
from ibpbench.errors import InputError
from ibpbench.suite.certification.problems.classifier import RobustnessProblem
from ibpbench.suite.certification.problems.instances import (
    INSTANCES_FILE,
    MODEL_FILE,
    property_file,
    require_box,
    write_instances,
)
from ibpbench.suite.certification.problems.verdicts import certify_at
from ibpbench.suite.certification.search.pgd import Effort
from ibpbench.suite.cli.example_options import (
    EFFORT_FLAGS,
    EXAMPLE_FLAGS,
    add_model_and_example_options,
    effort_from_options,
    problem_from_options,
)
from ibpbench.suite.cli.flags import refuse_flags
from ibpbench.suite.files import OutputFolder
from ibpbench.suite.formats.models import NATIVE_SUFFIX, ONNX_SUFFIX, read_model, save_model
from ibpbench.text import plain

_TIMEOUT = 300
_SUFFIXES = ONNX_SUFFIX, NATIVE_SUFFIX
# With one of these endings, --out means a file. Others, as in eps0.1, may end a folder's name.
_OTHER_SUFFIXES = {
    *(".pt", ".pt2", ".pth", ".ckpt", ".bin", ".pkl", ".pickle", ".joblib", ".npy", ".npz", ".mat"),
    *(".h5", ".hdf5", ".keras", ".pb", ".tflite", ".msgpack", ".ort", ".nnet", ".vnnlib"),
    *(".csv", ".json", ".txt", ".gz", ".tar", ".tgz", ".zip"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags."""
    add = parser.add_argument
    add_model_and_example_options(parser)
    add(
        "--out",
        required=True,
        metavar="PATH",
        help=f"a folder for {MODEL_FILE}, and with --eps for the properties and {INSTANCES_FILE}; "
        f"or a {ONNX_SUFFIX} or {NATIVE_SUFFIX} file, for the model alone",
    )
    add(
        "--all",
        action="store_true",
        default=None,
        help="write a property for every example, not only for the undecided ones",
    )
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"for each instance in {INSTANCES_FILE} (default: {_TIMEOUT})",
    )


def run(args: argparse.Namespace) -> int:
    """Write the files, and say what they are."""
    out, to_file = Path(args.out), _names_a_file(args.out)
    target = out if to_file else out / MODEL_FILE
    if args.eps is None:
        flags = (*EXAMPLE_FLAGS, *EFFORT_FLAGS, "all", "timeout")
        refuse_flags(args, flags, "is for properties: add --eps E")
    elif to_file:
        raise InputError(f"properties need a folder, but --out names the file {args.out}")
    net = read_model(args.model)  # saving it will warn if a final softmax or sigmoid is dropped
    if target.exists() and target.samefile(args.model):
        raise InputError(f"{target} is the model itself: choose another --out")
    if args.eps is not None:
        _export_instances(args, net, OutputFolder(out, "export"))
        return 0
    # A file has a record of its own, lest an export to its folder remove it as out of date.
    folder = OutputFolder(target.parent, "export FILE" if to_file else "export")
    folder.require_replaceable(target.name)
    with folder.replacing(keep_earlier=to_file or _has_users_list(folder)) as staged:
        _save(net, staged / target.name, target)
    print(f"Wrote {target}.")
    return 0


def _has_users_list(folder: OutputFolder) -> bool:
    """Whether the list of instances is the user's, which may name properties that we wrote."""
    try:
        folder.require_replaceable(INSTANCES_FILE)
    except InputError:
        return True
    return False


def _names_a_file(out: str) -> bool:
    """Whether --out is a model file, and not a folder. Other kinds of file are refused."""
    path = Path(out)
    suffix = path.suffix.lower()
    if path.is_dir() or out.endswith(("/", os.sep)):
        return False
    if suffix in _SUFFIXES:
        return True
    if (
        path.exists()
        or suffix in _OTHER_SUFFIXES
        or get_close_matches(suffix, _SUFFIXES, cutoff=0.8)
    ):
        raise InputError(
            f"cannot write the file {out}: --out takes a {' or '.join(_SUFFIXES)} file, or a folder"
        )
    return False


def _export_instances(args: argparse.Namespace, net: Net, folder: OutputFolder) -> None:
    effort = effort_from_options(args, Effort())
    timeout = positive("--timeout", _TIMEOUT if args.timeout is None else args.timeout)
    out, (asked, title) = folder.path, problem_from_options(args, net)
    perturbations, examples = asked.perturbations, range(len(asked.x))
    require_box(perturbations[0])
    names = starmap(property_file, product(examples, perturbations))
    folder.require_replaceable(MODEL_FILE, INSTANCES_FILE, *names)
    print(plain(title))
    with folder.replacing() as staged:
        _save(asked.net, staged / MODEL_FILE, out / MODEL_FILE)  # with any normalisation
        # The verdicts must be those of the file, whose weights may have been rounded.
        written = read_model(staged / MODEL_FILE)
        problem = RobustnessProblem(written, asked.data, perturbations, asked.backend)
        results = certify_at(problem, None if args.all else effort, progress=True, warn=True)
        chosen = [
            (index, perturbation)
            for perturbation, result in zip(perturbations, results, strict=True)
            for index in examples
            if args.all or result.verdicts[index] == "undecided"
        ]
        count = write_instances(problem, chosen, staged, timeout)
    properties = f"{count:,} propert{'y' if count == 1 else 'ies'}"
    which = "all the examples" if args.all else "the examples that are undecided"
    print(f"Wrote {MODEL_FILE}, {INSTANCES_FILE} and {properties} in {out}, for {which}.")


def _save(net: Net, path: Path, destination: Path) -> None:
    """Write `net` to `path`. Warnings name the `destination`, where the user will find the file."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        save_model(net, path)
    for warning in caught:
        warnings.warn(str(warning.message).replace(str(path), str(destination)), stacklevel=2)
