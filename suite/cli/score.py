"""`ibpbench score`: enter a model that was trained elsewhere on a track's leaderboard."""

import argparse
from pathlib import Path

from ibpbench.suite.cli.backend_options import (
    add_backend_options,
    add_place_options,
    backend_from_options,
)
from ibpbench.suite.cli.example_options import add_expectation_options, expectations_from_options
from ibpbench.suite.executor.pool import Place
from ibpbench.suite.leaderboard.elsewhere import score_model
from ibpbench.suite.render.table import percent
from ibpbench.suite.sweep.spec.experiment import load_experiment
from ibpbench.text import plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags."""
    add = parser.add_argument
    add("track", metavar="TRACK", help="a shipped track, such as track-mnist-small, or a TOML file")
    add("model", type=Path, metavar="MODEL", help="a .safetensors or .onnx file")
    add("--name", help="of its row (default: the file's)")
    add("--out", type=Path, metavar="DIR", help="default: runs/TRACK")
    add_expectation_options(parser)
    add_backend_options(parser)
    add_place_options(parser)


def run(args: argparse.Namespace) -> int:
    """Verify the model as the track does, and save its row."""
    experiment, name = load_experiment(args.track), args.name or args.model.stem
    out = args.out or Path("runs", experiment.name)
    stated = expectations_from_options(args)
    place = Place(args.workers, args.scheduler, any_gpu=args.device in ("cuda", "auto"))
    backend = backend_from_options(args)
    (score,) = score_model(experiment, args.model, stated, name, out, backend, place).scores
    clean, certified = percent(1 - score.clean_error), percent(1 - score.certified_error)
    print(plain(f"{name}: {clean} clean, {certified} certified. See `ibpbench leaderboard {out}`."))
    return 0
