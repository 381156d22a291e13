"""Scoring a model that was trained elsewhere, as its track scores any row."""

import hashlib
import json
import warnings
from pathlib import Path

from ibpbench.backends.backend import Backend
from ibpbench.errors import InputError
from ibpbench.suite.certification.problems.expectations import Expectations, near_chance_warning
from ibpbench.suite.certification.search.limits import SearchLimits
from ibpbench.suite.certification.search.pgd import Effort
from ibpbench.suite.evaluation import as_classifier
from ibpbench.suite.executor.pool import Place
from ibpbench.suite.formats.models import load_model
from ibpbench.suite.leaderboard.boards import ELSEWHERE
from ibpbench.suite.runs.folder import RunFolder
from ibpbench.suite.runs.record import UNKNOWN, Environment, RunRecord
from ibpbench.suite.runs.settings import SHAPE_OF_SET
from ibpbench.suite.sweep.plan import load_data
from ibpbench.suite.sweep.spec.experiment import Experiment
from ibpbench.suite.sweep.spec.run_spec import RunSpec
from ibpbench.suite.sweep.spec.saved_model import SavedModel
from ibpbench.suite.sweep.spec.track import track_of
from ibpbench.suite.sweep.worker.scoring import search_score, search_with_proofs

FOLDER = "elsewhere"  # apart from a sweep's runs, since a report would look for their training


def score_model(
    experiment: Experiment,
    model: Path,
    expectations: Expectations,
    name: str,
    out: Path,
    backend: Backend,
    place: Place,
) -> RunRecord:
    """Save `model` under `out`, with what it expects built in, and its score and proofs."""
    if (track := track_of(experiment)) is None:
        raise InputError(f"{experiment.name} is not a track: name one, such as track-mnist-small")
    data, protocol = load_data(experiment), track.protocol
    examples = data.splits[data.judged_split]
    net = as_classifier(expectations.built_in(load_model(model), examples), examples)
    saved = SavedModel.of(net, model.name)
    asked = {n: protocol[n] for n in ("eps", *SHAPE_OF_SET) if n in protocol}
    spec = RunSpec.from_settings(asked | {"model": saved, "seed": protocol["seed"][0]})
    identity = json.dumps([saved.digest, net.classes, vars(track), data.summary.digest])
    key, folder = hashlib.sha256(identity.encode()).hexdigest()[:16], RunFolder(out / FOLDER)
    if not (lock := folder.claim(key)):
        raise InputError(f"another command is scoring this model into {out}: wait for it")
    try:
        files = folder.weights(key)
        files.write_final(net)
        limits = SearchLimits(protocol["bound"], protocol.get("timeout"))
        question = files.read_final(), examples, spec.perturbation, backend, Effort(seed=spec.seed)
        result = search_with_proofs(*question, limits, files, place=place, progress=True)
        marks = {"objective": ELSEWHERE, "name": name, "eval_eps": [], "attack": False}
        environment = Environment(backend.device, backend.runtime.hardware(), UNKNOWN, {})
        scores = [search_score(data.judged_split, result)]
        settings, summary = spec.settings() | marks, data.summary
        run = RunRecord(key, settings, summary, environment, "scored", scores=scores, track=track)
        folder.save(run)
    finally:
        lock.release()
    if warning := near_chance_warning(result.clean_error, examples):
        warnings.warn(warning, stacklevel=2)
    return run
