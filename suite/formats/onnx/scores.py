"""Finding a classifier's scores among a graph's outputs, and the classes that they stand for."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto

from ibpbench.datasets.labels import named_classes
from ibpbench.errors import InputError

CLASSES_KEY = "ibpbench.classes"  # in the metadata: a JSON list
_KEEP_SCORES = ("Identity", "ZipMap")  # the second only pairs each score with its class
_KEEP_ORDER = (*_KEEP_SCORES, "Softmax", "LogSoftmax")
_KEEP_LABELS = ("Identity", "Cast", "Reshape", "Squeeze", "ArrayFeatureExtractor")


class Scores(NamedTuple):
    """The tensors to read, and the `classes` that a label output gives to the scores, if any.

    If `two_from_one`, the one tensor is a logit f, and the scores are (1 - sigmoid(f), sigmoid(f)).
    """

    tensors: list[str]
    two_from_one: bool
    classes: list[Any]
    label_follows_softmax: bool


def find_scores(graph: GraphProto, constants: Mapping[str, NDArray[Any]]) -> Scores:
    """The outputs, or the one of two whose ArgMax the other is, as scikit-learn writes it."""
    makers = {node.output[0]: node for node in graph.node if node.output and node.input}
    names, classes, follows_softmax = [value.name for value in graph.output], [], False
    labels = [
        name for name in names if _is(makers, _trace(makers, name, _KEEP_LABELS)[-1], "ArgMax")
    ]
    if len(names) == 2 and len(labels) == 1:
        names.remove(labels[0])
        *steps, chosen = _trace(makers, labels[0], _KEEP_LABELS)
        *kept, ranked = _trace(makers, makers[chosen].input[0], _KEEP_ORDER)
        follows_softmax = not all(_is(makers, name, *_KEEP_SCORES) for name in kept)
        same_scores = ranked == _trace(makers, names[0], _KEEP_ORDER)[-1]
        if not same_scores or _axis(makers[chosen]) not in (1, -1):
            raise InputError("its label output is not the ArgMax of its other output")
        for step in steps:
            if _is(makers, step, "ArrayFeatureExtractor"):
                classes = np.ravel(constants.get(makers[step].input[0], [])).tolist()
    if not names:
        raise InputError("it has no output")
    tensors = [_trace(makers, name, _KEEP_SCORES)[-1] for name in names]
    logit = _logit_of_pair(makers, tensors[0], constants) if len(tensors) == 1 else None
    return Scores([logit] if logit else tensors, logit is not None, classes, follows_softmax)


def stated_classes(model: ModelProto, scores: Scores) -> tuple[str, ...] | None:
    """The classes that the file names: in its metadata, or else through its label output."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if CLASSES_KEY not in metadata:
        return named_classes("its classes", scores.classes) if scores.classes else None
    try:
        return json.loads(metadata[CLASSES_KEY])  # which the network will check
    except (ValueError, RecursionError):
        raise InputError(f"it is damaged: its metadata {CLASSES_KEY!r} is not JSON") from None


def _logit_of_pair(
    makers: Mapping[str, NodeProto], name: str, constants: Mapping[str, NDArray[Any]]
) -> str | None:
    """f, if the tensor `name` is Concat(1 - p, p) for p = Sigmoid(f)."""
    if not _is(makers, name, "Concat") or _axis(makers[name]) not in (1, -1):
        return None
    rest, p = makers[name].input[0], makers[name].input[-1]
    if len(makers[name].input) == 2 and _is(makers, rest, "Sub") and _is(makers, p, "Sigmoid"):
        one, *taken = makers[rest].input
        if taken == [p] and np.ravel(constants.get(one, [])).tolist() == [1]:
            return makers[p].input[0]
    return None


def _trace(makers: Mapping[str, NodeProto], name: str, operators: Collection[str]) -> list[str]:
    """`name`, and the tensors that it comes from through any of `operators`."""
    names = [name]
    while _is(makers, name, *operators) and len(names) <= len(makers):  # a damaged graph may loop
        node = makers[name]
        name = node.input[-1 if node.op_type == "ArrayFeatureExtractor" else 0]
        names.append(name)
    return names


def _is(makers: Mapping[str, NodeProto], name: str, *operators: str) -> bool:
    known = name in makers and makers[name].domain in ("", "ai.onnx", "ai.onnx.ml")
    return known and makers[name].op_type in operators


def _axis(node: NodeProto) -> int:
    return next((entry.i for entry in node.attribute if entry.name == "axis"), 0)
