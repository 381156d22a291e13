"""`ibpbench theory`: the theorem's conditions on a data set, or its proof's steps as measured."""

import argparse
import warnings
from pathlib import Path

from ibpbench.datasets.dataset import Dataset
from ibpbench.errors import InputError
from ibpbench.suite.cli.backend_options import add_backend_options, backend_from_options
from ibpbench.suite.cli.data_options import add_data_options, load_from_options
from ibpbench.suite.cli.flags import refuse_flags
from ibpbench.suite.files import OutputFolder
from ibpbench.suite.flow.loop import FlowRecipe
from ibpbench.suite.flow.proof import ProofGrid, measure_proof
from ibpbench.suite.progress import say
from ibpbench.suite.radius import radius
from ibpbench.suite.render.table import FORMATS
from ibpbench.suite.reports.theory import assessment_table
from ibpbench.suite.theory.assessment import assess, rescale, stretch
from ibpbench.suite.theory.collapse import CollapseRisk
from ibpbench.suite.theory.kernel import ibp_limit

_EPS, _WIDTH, _DELTA = 0.001, 2048, 0.1
_LIMIT_EXAMPLES = 256  # for λ0(ε), which takes far longer than λ0
_PROOF_RADII, _PROOF_WIDTHS, _PROOF_EXAMPLES = (0, 0.001, 0.005, 0.02), (32, 128, 512, 2048), 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags."""
    add = parser.add_argument
    add("--eps", type=radius, nargs="+", help=f"the radius (default: {_EPS})")
    add("--width", type=int, nargs="+", help=f"the network's width (default: {_WIDTH})")
    add("--delta", type=float, help=f"the chance of failure (default: {_DELTA})")
    add("--rescale", action="store_true", help="map the data into [ε, 1] first")
    add("--format", choices=FORMATS, default="table", help="of the table (default: %(default)s)")
    add_data_options(parser)
    add = parser.add_argument_group(
        "the proof's steps",
        f"With --proof, --eps and --width take several values (default: {_spaced(_PROOF_RADII)} "
        f"and {_spaced(_PROOF_WIDTHS)}), and --limit defaults to {_PROOF_EXAMPLES}.",
    ).add_argument
    add("--proof", action="store_true", help="follow flows across radii and widths, and draw them")
    add("--out", type=Path, metavar="DIR", help="for the figure and data (default: runs/proof)")
    add("--time", type=float, help=f"the length of each flow (default: {FlowRecipe.time})")
    add("--tol", type=float, help=f"as for flow (default: {FlowRecipe.tol})")
    add("--seed", type=int, help="of the initial weights (default: 0)")
    add("--plain", action="store_true", default=None, help="as for flow")
    add_backend_options(parser, "float64")


def run(args: argparse.Namespace) -> int:
    """Print the table. The status is 0 whether or not the theorem applies."""
    (_show_proof if args.proof else _show_conditions)(args)
    return 0


def _show_conditions(args: argparse.Namespace) -> None:
    radii, widths = args.eps or [_EPS], args.width or [_WIDTH]
    if len(radii) > 1 or len(widths) > 1:
        raise InputError("several radii or widths belong to --proof: add that flag")
    refuse_flags(args, ("out", "time", "tol", "seed", "plain"), "belongs to --proof: add that flag")
    data = load_from_options(args)
    data, title = _as_asked(data, radii[0], args.rescale)
    if len(data.classes) != 2:
        title += " The theorem is for two classes, which --classes A B chooses."
    delta = _DELTA if args.delta is None else args.delta
    found = assess(data.x, eps=radii[0], width=widths[0], delta=delta, progress=True)
    limit = None
    if len(data.classes) == 2 and found.eps:
        sample = data.head(_LIMIT_EXAMPLES)
        limit = ibp_limit(sample.x, sample.y, eps=found.eps, progress=True)
    print(assessment_table(found, title, limit).render(args.format))
    if len(data.classes) == 2 and (risk := CollapseRisk(data)).is_high(found.eps):
        warnings.warn(risk.warning(found.eps), stacklevel=1)


def _show_proof(args: argparse.Namespace) -> None:
    from ibpbench.suite.reports.proof import history_table, proof_table, save_proof_figure

    refuse_flags(args, ("delta",), "does not go with --proof")
    given = {"time": args.time, "tol": args.tol, "plain": args.plain}
    recipe = FlowRecipe(**{name: value for name, value in given.items() if value is not None})
    grid = ProofGrid(args.eps or _PROOF_RADII, args.width or _PROOF_WIDTHS, recipe, args.seed or 0)
    data = load_from_options(args, default_limit=_PROOF_EXAMPLES)
    data, title = _as_asked(data, grid.radii[-1], args.rescale)
    folder = OutputFolder(args.out or Path("runs/proof"), "theory")
    folder.require_replaceable("proof.csv", "proof.png", "proof.pdf")
    with folder.replacing() as staged:  # entered first, so that a bad path fails before the work
        proof = measure_proof(data, grid, backend=backend_from_options(args), progress=True)
        print(proof_table(proof, title).render(args.format))
        (staged / "proof.csv").write_text(history_table(proof).render("csv") + "\n", "utf-8")
        save_proof_figure(proof, staged, title)
    say(f"Wrote {folder.path / 'proof.png'}, with proof.pdf and proof.csv beside it.")


def _as_asked(data: Dataset, eps: float, rescaled: bool) -> tuple[Dataset, str]:
    """The data, `rescaled` into [ε, 1] or not, and its description."""
    if not rescaled:
        return data, data.description
    raw_radius = eps * stretch(data.x, eps=eps)
    note = f"Rescaled into [{eps:g}, 1], where a radius of {eps:g} is {raw_radius:.6g} before."
    classes = range(len(data.classes))  # a subset may lack some
    moved = Dataset.from_labels(rescale(data.x, eps=eps), data.labels, classes)
    return moved, f"{data.description} {note}"


def _spaced(values: tuple[float, ...]) -> str:
    return " ".join(map(str, values))
