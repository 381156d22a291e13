"""A network with weights, from a file or from Python, as the start of a sweep's runs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from ibpbench.backends.network.layers import Shape
from ibpbench.backends.network.networks import Net, Network, TwoLayerNet
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.backends.registry import get_backend
from ibpbench.datasets.dataset import Dataset
from ibpbench.errors import InputError
from ibpbench.settings import declared
from ibpbench.suite.evaluation import as_classifier, check_data, inputs_of, labels_for, mean_loss
from ibpbench.suite.formats.models import NATIVE_SUFFIX, load_model
from ibpbench.suite.formats.native import network_digest
from ibpbench.suite.models.architectures import Architecture
from ibpbench.suite.runs.weights import TrainingSet, read_training_set

# An untrained network's loss is that of guessing by the classes' shares, or more. One whose loss on
# a sample is below this part of it has been trained for the task.
_TRAINED_BELOW, _SAMPLE = 0.8, 256


@dataclass(frozen=True)
class SavedModel:
    """A starting network, with the methods of an `Architecture`."""

    digest: str
    classes: tuple[str, ...] | None
    net: Net = field(compare=False, repr=False)
    file: str | None = field(compare=False)
    training_set: TrainingSet | None = field(compare=False)

    @classmethod
    def of(cls, net: Net, file: str | None = None, training_set: TrainingSet | None = None) -> Self:
        """Hash `net` itself and not its `file`, since ONNX may keep the weights in another."""
        return cls(network_digest(net)[:12], net.classes, net, file, training_set)

    def is_trained_within(self, data: Dataset) -> bool:
        """Whether its file shows that it was trained only on `data`, or on the start of it."""
        if self.training_set is None:
            return False
        return data.take(slice(self.training_set.size)).digest == self.training_set.digest

    def require_unseen(self, train: Dataset, validation: Dataset) -> None:
        """Refuse a `validation` split that the network may have been trained on.

        That is any, unless its file shows otherwise or it has yet to learn these examples.
        """
        if self.is_trained_within(train):
            return
        check_data(self.net, train)
        net = as_classifier(self.net, train)
        sample = validation.take(slice(None, None, -(-len(validation) // _SAMPLE)))
        examples = inputs_of(sample), labels_for(net, sample)
        (margins,) = get_backend("numpy").rival_margins(net, *examples, Perturbation())
        shares = np.unique(train.labels, return_counts=True)[1] / len(train)
        if mean_loss(margins) < _TRAINED_BELOW * -(shares * np.log(shares)).sum():
            raise InputError(
                f"{self.file or 'the model'} already fits the validation examples, and may have "
                "been trained on them: score the test set instead, or start from a run that held "
                "out the same examples. If it has never seen them, give --unseen-validation"
            )

    @property
    def is_two_layer(self) -> bool:
        """Whether it is the paper's network."""
        return isinstance(self.net, TwoLayerNet)

    def settings(self) -> dict[str, Any]:
        """The settings of an `Architecture`, and the name of the file without its folder."""
        unused = dict.fromkeys(declared(Architecture))
        return unused | {"model": f"saved:{self.digest}", "model_file": self.file}

    def no_wider_than(self, width: int) -> Self:
        """Itself, since it has no width to choose."""
        return self

    def build(self, input_shape: Shape, classes: int, seed: int) -> Net:
        """The network, whatever the seed."""
        return self.net

    def parameter_count(self, input_shape: Shape, classes: int) -> int:
        """How many numbers are trained."""
        return sum(array.size for array in self.net.parameters)

    def blank_network(self, input_shape: Shape, classes: int) -> Network:
        """The network as layers."""
        return self.net.as_network()


def model_from(entry: Any, folder: Path) -> Any:
    """One entry of the axis `model`. A network, or a file's name, becomes a `SavedModel`."""
    if isinstance(entry, Net):
        return SavedModel.of(entry)
    if isinstance(entry, str) and (Path(entry).suffix or Path(entry).name != entry):
        path = folder / Path(entry).expanduser()
        net, is_native = load_model(path), path.suffix.lower() == NATIVE_SUFFIX
        return SavedModel.of(net, path.name, read_training_set(path) if is_native else None)
    return entry
