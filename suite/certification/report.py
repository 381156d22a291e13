"""Showing verdicts: the table, the JSON, and the files for each example."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ibpbench.datasets.dataset import Dataset
from ibpbench.suite.certification.pgd import Effort
from ibpbench.suite.certification.verdicts import VERDICTS, Certification
from ibpbench.suite.files import replacing
from ibpbench.suite.reports.table import Table, percent

VERSION = 1  # of the JSON and of counterexamples.npz

_CERTIFICATE = "IBP in float64, less a bound on its rounding error"


def verdict_table(results: Sequence[Certification], effort: Effort | None, title: str) -> Table:
    """The verdicts at each radius, and the bracket round the true robust error."""
    lower = "no attack" if effort is None else "PGD"
    headers = ["ε", *VERDICTS, f"robust error\nat least ({lower})", "robust error\nat most (IBP)"]
    rows = [
        [
            f"{result.eps:.15g}",
            *result.counts.values(),
            percent(result.attack_error),
            percent(result.certified_error),
        ]
        for result in results
    ]
    quartiles = np.quantile(results[0].radii, [0.25, 0.5, 0.75], method="lower")
    notes = [
        f"Certified: by {_CERTIFICATE}.",
        f"Attacked: by {effort}, confirmed in float64." if effort else "No attack was run.",
        f"Clean error: {percent(results[0].clean_error)}.",
        "Largest certified radius (IBP): median {1:g}, quartiles {0:g} and {2:g}.".format(
            *quartiles
        ),
    ]
    return Table(headers, rows, title, notes)


def as_json(results: Sequence[Certification], effort: Effort | None, title: str) -> dict[str, Any]:
    """Everything in the table, with each example's verdicts and radius."""
    return {
        "version": VERSION,
        "description": title,
        "certificate": _CERTIFICATE,
        "attack": None if effort is None else str(effort),
        "results": [
            {
                "eps": result.eps,
                **result.counts,
                "clean_error": result.clean_error,
                "attack_error": result.attack_error,
                "certified_error": result.certified_error,
                "verdicts": result.verdicts.tolist(),
            }
            for result in results
        ],
        "radii": results[0].radii.tolist(),
    }


def write_examples(results: Sequence[Certification], data: Dataset, path: Path) -> None:
    """A CSV file with a row for each example."""
    columns: dict[str, Any] = {
        "example": range(len(data)),
        "class": [data.classes[label] for label in data.labels],
        "certified_radius": results[0].radii.tolist(),
    }
    for result in results:
        columns[f"verdict_{result.eps:.15g}"] = result.verdicts
        margins = [margin if margin > -np.inf else None for margin in result.margins.tolist()]
        columns[f"margin_{result.eps:.15g}"] = margins
    table = Table(list(columns), list(zip(*columns.values(), strict=True)))
    with replacing(path) as temporary:
        temporary.write_text(table.render("csv") + "\n", encoding="utf-8")


def write_counterexamples(results: Sequence[Certification], data: Dataset, path: Path) -> None:
    """An .npz file with each attacked example's point, and the least ε at which it was found."""
    points = results[-1].counterexamples
    radii = [min(r.eps for r in results if index in r.counterexamples) for index in points]
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez(
            file,
            version=VERSION,
            example=np.array(list(points), np.int64),
            eps=np.array(radii, np.float64),
            x=np.array(list(points.values()), np.float64).reshape(-1, *data.shape),
        )


def draw_accuracy(
    results: Sequence[Certification], effort: Effort | None, title: str, folder: Path
) -> Path:
    """Certified accuracy against ε as a PNG and a PDF, with the attack's ceiling where it ran."""
    from matplotlib.ticker import PercentFormatter

    from ibpbench.suite.reports.style import literal, new_figure, save_figure, series_style

    radii, asked = np.sort(results[0].radii), [result.eps for result in results]
    end = 1.1 * max(asked[-1], float(np.quantile(radii, 0.99, method="lower"))) or 1
    # Exactly the examples whose radius is at least `step` are certified up to it.
    steps = np.unique([0, *radii[radii < end], end])
    shares = 1 - np.searchsorted(radii, steps.clip(min=np.finfo(float).tiny)) / len(radii)
    figure, (axes,) = new_figure(panel=(6.4, 4.4))
    curve: dict[str, Any] = series_style(1, markers=False) | {"linestyle": "-"}
    axes.step(steps, shares, where="pre", label="certified (IBP): a lower bound", **curve)
    axes.axhline(1 - results[0].clean_error, label="clean", **series_style(0, markers=False))
    if effort is not None:
        ceilings = [1 - result.attack_error for result in results]
        points: dict[str, Any] = series_style(3) | {
            "linestyle": "",
            "markersize": 7,
            "clip_on": False,
        }
        axes.plot(asked, ceilings, label="under attack (PGD): an upper bound", **points)
    axes.set(xlim=(0, end), ylim=(0, 1.02), xlabel="ε, in the data's units", ylabel="accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_title(literal(title), fontsize=8)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return save_figure(figure, folder, "certified_accuracy")
