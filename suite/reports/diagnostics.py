"""What the diagnostics in a history are called, and the tables that they are shown in."""

import re
from collections.abc import Collection, Iterable, Iterator

from ibpbench.suite.runs.record import RunRecord

# For each column of the history: its heading and its header.
GRAM = {
    "lambda_min": ("eigenvalues of H", "least"),
    "lambda_max": ("eigenvalues of H", "greatest"),
    "noise_floor": ("eigenvalues of H", "noise floor"),
    "gram_drift": ("drift", "H from H(0)"),
    "gram_drift_infinite": ("drift", "H(0) from H∞"),
    "movement_max": ("neuron movement", "largest"),
    "movement_mean": ("neuron movement", "mean"),
    "activation_flips": ("flipped", "activations"),
    "sign_flips": ("flipped", "signs"),
    "descent_measured": ("rate of descent", "measured"),
    "descent_gram": ("rate of descent", "pᵀHp"),
    "descent_bound": ("rate of descent", "bound"),
}
LAYER_QUANTITIES = ("width", "active", "inactive", "unstable")
GRAM_LEGEND = (
    "H is the Gram matrix of the IBP margins' gradients. An eigenvalue below the noise floor means "
    "nothing."
)
_DESCENT = "The bound on the rate of descent is the least eigenvalue times the squared norm of p."
LAYER_LEGEND = (
    "A layer's width is the mean length of the intervals that enter its ReLUs. A ReLU is active if "
    "its interval is above 0, inactive if none of it is, and otherwise unstable."
)
PROPAGATION = {
    "tightness": ("propagation", "tightness"),
    "helpful_gates": ("helpful gates", "still open"),
}
PROPAGATION_LEGEND = (
    "Tightness is 1 where IBP's interval of a margin is exact for fixed gates, and near 0 where it "
    "is far too wide. A helpful gate is a neuron that fires for an example and votes for its label."
)


def is_diagnostic(column: str) -> bool:
    """Whether this column of the history is measured on the diagnostics' examples alone."""
    return any(sections([column]))


def sample(runs: Iterable[RunRecord]) -> str:
    """Such as "on 256 examples": what the diagnostics of `runs` saw, if they have any."""
    counts = {count for run in runs for count in run.history.get("diagnostic_examples", [])[:1]}
    return f"on {' or '.join(f'{n:,.0f}' for n in sorted(counts))} examples" if counts else ""


def titled(title: str, columns: Iterable[str], runs: Iterable[RunRecord]) -> str:
    """`title`, with the `sample` if any of these `columns` rests on it."""
    seen = sample(runs) if any(map(is_diagnostic, columns)) else ""
    return f"{title}, measured {seen}" if seen else title


def layer_numbers(columns: Iterable[str]) -> list[int]:
    """The layers that these columns of a history describe."""
    return sorted({int(found[1]) for name in columns if (found := re.match(r"layer(\d+)_", name))})


def sections(columns: Collection[str]) -> Iterator[tuple[str, dict[str, tuple[str, str]], str]]:
    """For each table that has some of `columns`: its title, their headings, and its legend."""
    layers = {
        f"layer{layer}_{quantity}": (f"layer {layer}", quantity)
        for layer in layer_numbers(columns)
        for quantity in LAYER_QUANTITIES
    } | {"output_width": ("output", "width")}
    for title, headings, legend in (
        ("The Gram matrix", GRAM, f"{GRAM_LEGEND} {_DESCENT}"),
        ("Intervals by layer", layers, LAYER_LEGEND),
        ("Propagation", PROPAGATION, PROPAGATION_LEGEND),
    ):
        if present := {name: headings[name] for name in headings if name in columns}:
            yield title, present, legend
