"""One node of a graph, with its inputs looked up, and what is known of its operator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from ibpbench.checks import finite_array
from ibpbench.errors import InputError
from ibpbench.suite.formats.limits import Budget
from ibpbench.suite.formats.onnx.chain import Chain

Result = TypeVar("Result")

_AFTER_A_FINAL_SOFTMAX = {"Identity", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose"}
_AFTER_A_FINAL_SOFTMAX |= {"Cast", "CastLike", "Dropout"}
_MOST_INTEGERS = 128  # two for each of the most axes that an array can have


@dataclass(frozen=True)
class Node:
    """Each of `inputs` is a constant, the chain of a tensor that varies, or None if left out."""

    operator: str
    opset: int
    inputs: list[NDArray[Any] | Chain | None]
    attributes: dict[str, Any]
    budget: Budget
    outputs: int = 1

    @property
    def chain(self) -> Chain:
        """The first input, which must be the one that varies."""
        if not isinstance(self.inputs[0], Chain):
            raise InputError("it is only supported with the network's values as its first input")
        return self.inputs[0]

    def optional(self, index: int) -> NDArray[Any] | None:
        """A constant input, unless it is left out."""
        given = self.inputs[index] if index < len(self.inputs) else None
        if isinstance(given, Chain):
            raise InputError(f"its input {index} must be a constant, not the network's values")
        return given

    def constant(self, index: int) -> NDArray[Any]:
        """A constant input that must be there."""
        constant = self.optional(index)
        if constant is None:
            raise InputError("one of its inputs is missing")
        return constant

    def weights(self, index: int) -> NDArray[Any]:
        """A constant input that goes into a layer."""
        return finite_array("its constant", self.constant(index))

    def origin(self, *indices: int) -> tuple[int, ...]:
        """A key that is the same wherever nodes take these very constants."""
        return tuple(id(self.constant(index)) for index in indices)

    def shaped_like(self, index: int) -> NDArray[Any]:
        """An input of which only the shape and the type matter."""
        given = self.inputs[index]
        return given.stand_in() if isinstance(given, Chain) else self.constant(index)

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """What older opsets give as the attribute `name`, and newer ones as an input."""
        given = self.optional(index)
        if given is not None and name in self.attributes:
            self.refuse(name)
        return self.attributes.get(name, default) if given is None else given

    def integers(self, name: str, index: int, default: list[int] | None = None) -> list[int]:
        """A `setting` that is a list of whole numbers. Without a `default`, it must be there."""
        given = self.setting(name, index, default)
        if given is None or (np.size(given) and np.asarray(given).dtype.kind not in "iu"):
            raise InputError(f"its {name} must be given, as whole numbers")
        if np.size(given) > _MOST_INTEGERS:
            raise InputError(f"its {name} must have at most {_MOST_INTEGERS} numbers")
        return np.ravel(given).tolist()

    def require(self, **values: Any) -> None:
        """Refuse each of these attributes if it is given with another value."""
        for name, value in values.items():
            if self.attributes.get(name, value) != value:
                self.refuse(name)

    def refuse(self, name: str) -> NoReturn:
        """Refuse the attribute `name`."""
        value = self.attributes[name]
        shown = repr(value.decode(errors="replace") if isinstance(value, bytes) else value)
        raise InputError(one_line(f"the attribute {name[:80]} = {shown[:80]} is not supported"))


@dataclass(frozen=True)
class Rule(Generic[Result]):
    """What to do with an operator, the most inputs that it may have, and its attributes."""

    apply: Callable[[Node], Result]
    most_inputs: float = 1
    attributes: tuple[str, ...] = ()

    def __call__(self, node: Node) -> Result:
        for name in node.attributes:
            if name not in self.attributes:
                node.refuse(name)
        if len(node.inputs) > self.most_inputs:
            raise InputError(f"it has {len(node.inputs)} inputs, which is too many")
        try:
            for given in node.inputs:
                if isinstance(given, Chain) and node.operator not in _AFTER_A_FINAL_SOFTMAX:
                    given.unsquash()
            return self.apply(node)
        except InputError:
            raise
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"it is not valid ({one_line(error)})") from error


def one_line(text: object) -> str:
    """A library's message or a file's text, cut to fit in a message of ours."""
    return " ".join(str(text).split())[:300]
