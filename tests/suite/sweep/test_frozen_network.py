"""An objective's frozen network is in a run's key, and reaches the workers."""

from dataclasses import dataclass

import pytest

import ibpbench as ib
from ibpbench.datasets.load import load_splits
from ibpbench.suite.sweep.spec.experiment import chosen_experiment
from ibpbench.suite.sweep.spec.grid import expand

TRAIN, _ = load_splits("synthetic", limit=48)
SETTINGS = {"eps": 0.01, "epochs": 1, "lr": 0.1}


@dataclass
class Imitate:
    frozen_network: str

    def __call__(self, batch):
        return ((batch.logits - batch.frozen.logits) ** 2).mean()


def test_a_worker_trains_on_the_teacher_that_is_in_the_key(out, tmp_path):
    objective, losses = Imitate(str(tmp_path / "teacher.safetensors")), []
    for seed, workers in (1, 2), (2, None):
        teacher = ib.build_network("two-layer", TRAIN, width=4, seed=seed)
        ib.save_model(teacher, objective.frozen_network)
        runs = ib.sweep(
            data=TRAIN, width=8, objective=objective, out=out, workers=workers, **SETTINGS
        )
        net, recipe = (
            ib.build_network("two-layer", TRAIN, width=8),
            ib.Recipe(objective=Imitate(teacher), **SETTINGS),
        )
        losses.append(
            ib.train(net, TRAIN, recipe, backend=ib.get_backend("torch")).history["loss"][-1]
        )
        assert runs.train_loss.item() == pytest.approx(losses[-1], rel=1e-5)
    assert losses[0] != pytest.approx(losses[1], rel=1e-4)


def test_a_subclass_keeps_the_settings_of_its_stored_runs(tmp_path):
    (tmp_path / "mine.py").write_text("import ibpbench as ib\nclass Mine(ib.objectives.PGD): ...")
    (spec,) = expand(chosen_experiment(None, {"eps": 0.1, "objective": f"{tmp_path}/mine.py:Mine"}))
    saved = {name for name in spec.settings() if name.startswith("objective.")}
    assert saved == {"objective.steps", "objective.step_size"}
