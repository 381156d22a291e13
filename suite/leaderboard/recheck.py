"""Proving a row again: its first seed's proofs, on its weights and the track's own examples."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.datasets.load import NAMED
from ibpbench.errors import InputError
from ibpbench.settings import declared
from ibpbench.suite.certification.problems.archive import Archive, refusing_damage
from ibpbench.suite.certification.problems.saved_claims import ExamplesClaim
from ibpbench.suite.certification.problems.specification import Specification
from ibpbench.suite.certification.replay.examples import replay
from ibpbench.suite.executor.pool import Place
from ibpbench.suite.formats.native import read_native
from ibpbench.suite.leaderboard.boards import Board, is_elsewhere
from ibpbench.suite.models.architectures import Architecture
from ibpbench.suite.progress import say
from ibpbench.suite.runs.record import RunRecord, Track
from ibpbench.suite.runs.weights import WeightFiles
from ibpbench.suite.sweep.plan import load_data
from ibpbench.suite.sweep.spec.data import SweepData
from ibpbench.suite.sweep.spec.experiment import Experiment
from ibpbench.suite.sweep.spec.settings import DATA_OPTIONS
from ibpbench.text import brief, counted


def recheck(board: Board, own_data: Path | None, place: Place) -> None:
    """Replay each row that has proofs, and add to its faults whatever does not hold.

    `own_data` is where the examples are, if the track's are not a named data set.
    """
    if not any(row.proved for row in board.rows):
        return
    data = _data_of(board.track, own_data)
    for row in board.rows:
        if row.proved:
            say(f"Rechecking {row.entry}: {row.proved[0].key}")
            row.is_replayed = True
            try:
                row.faults += _faults(*row.proved, board.track, data, place)
            except InputError as error:
                folder = row.proved[1].folder  # a published page names no path of this machine
                row.faults.append(str(error).replace(str(folder), f"weights/{folder.name}"))


def _perturbation(track: Track) -> Perturbation:
    eps, clip, norm, ratios = map(track.protocol.get, ("eps", "clip", "norm", "eps_ratios"))
    return Perturbation.checked(eps, clip, norm, ratios)


def _data_of(track: Track, own_data: Path | None) -> SweepData:
    options = {n: v for n, v in track.protocol.items() if n in (*DATA_OPTIONS, "sample")}
    if (name := str(options.get("data"))) not in NAMED:  # an entry does not choose what is opened
        if own_data is None:
            raise InputError(
                f"the track {brief(track.name)} is on {brief(name)}: give it as --data"
            )
        options["data"] = str(own_data)
    return load_data(Experiment(track.name).overridden(options))


def _faults(
    run: RunRecord, files: WeightFiles, track: Track, data: SweepData, place: Place
) -> Iterator[str]:
    examples, around = data.splits[data.judged_split], _perturbation(track)
    if (run.data.digest, run.scores[0].split) != (data.summary.digest, data.judged_split):
        raise InputError("its data is not the track's")
    net = read_native(files.final)
    if not is_elsewhere(run):
        architecture = Architecture(**{name: run.settings[name] for name in declared(Architecture)})
        size = architecture.parameter_count(data.train.shape, len(data.train.classes))
        if sum(array.size for array in net.parameters) != size:
            raise InputError(f"its network does not have the track's {size:,} parameters")
    with closing(Archive(files.proofs, "examples")) as archive, refusing_damage(archive.path):
        claim = ExamplesClaim.from_json(archive.claim)
    if claim.specification != Specification(around.at(0), (around.eps,)):
        raise InputError("its proofs are not for the track's radius and set of inputs")
    if claim.verdicts != [run.scores[0].verdicts]:
        yield "its figures are not those that its proofs are for"
    replayed = replay(files.proofs, net, examples, workers=place.workers, scheduler=place.scheduler)
    if rejected := replayed.rejected:
        yield f"the prover rejects {counted(len(rejected), 'verdict')}: {rejected[0]}"
