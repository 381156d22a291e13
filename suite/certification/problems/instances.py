"""Handing examples over to a complete verifier, in VNN-COMP's layout."""

from collections.abc import Iterable
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from pathlib import Path

from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.errors import InputError
from ibpbench.suite.certification.problems.classifier import RobustnessProblem
from ibpbench.suite.certification.prover.rounding import outer_box
from ibpbench.suite.formats.vnnlib.writer import robustness_text

MODEL_FILE = "model.onnx"
INSTANCES_FILE = "instances.csv"


def require_box(perturbation: Perturbation) -> None:
    """Refuse a set that a property cannot describe."""
    if perturbation.is_ball:
        raise InputError("a VNN-LIB property describes boxes, and no ℓ2 ball: leave out --norm 2")


def robustness_property(problem: RobustnessProblem, index: int, perturbation: Perturbation) -> str:
    """The VNN-LIB text that is satisfiable if example `index` is not robust to `perturbation`.

    It asks for a point of the ε-box at which another class ties with the true one, or beats it. The
    decimals are rounded outwards, so the box contains the exact one however they are read.
    """
    require_box(perturbation)
    eps, clip = perturbation.eps, perturbation.clip
    lower, upper = (
        tuple(map(Context(prec=17, rounding=rounding).create_decimal_from_float, ends[0].tolist()))
        for ends, rounding in zip(
            outer_box(problem.x[[index]], perturbation),
            (ROUND_FLOOR, ROUND_CEILING),
            strict=True,
        )
    )
    if not all(end.is_finite() for end in lower + upper):
        raise InputError(f"the box of example {index} overflows at eps={eps!r}: lower eps")
    own = int(problem.classes[index])
    clipped = "" if clip is None else f", clipped to {list(clip)}"
    if not perturbation.is_uniform_box:
        clipped = ", with a radius or a clip range for each feature"
    comment = f"Example {index}, of class Y_{own}, at eps = {eps!r}{clipped}"
    return robustness_text(lower, upper, own, problem.net.outputs, comment)


def property_file(index: int, perturbation: Perturbation) -> str:
    """The name of the file for one example at one radius."""
    return f"example_{index}_eps_{perturbation.eps!r}.vnnlib"


def write_instances(
    problem: RobustnessProblem,
    chosen: Iterable[tuple[int, Perturbation]],
    folder: Path,
    timeout: float,
) -> int:
    """Write a property for each `chosen` example, and the list of them, and return how many."""
    lines = []
    for index, perturbation in chosen:
        name = property_file(index, perturbation)
        (folder / name).write_text(
            robustness_property(problem, index, perturbation), encoding="utf-8"
        )
        lines.append(f"{MODEL_FILE},{name},{timeout:.15g}\n")
    (folder / INSTANCES_FILE).write_text("".join(lines), encoding="utf-8")
    return len(lines)
