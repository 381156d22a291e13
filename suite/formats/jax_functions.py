"""Networks from JAX functions, and back. JAX is imported only when one of these is called."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from ibpbench.backends.network.inputs import check_network
from ibpbench.backends.network.networks import Net, Network
from ibpbench.backends.registry import get_backend
from ibpbench.extras import import_extra
from ibpbench.suite.formats.logits import Logits


def from_jax(function: Callable[[Any], Any], input_shape: Sequence[int]) -> Network:
    """The network of a `function` of a batch (n, *input_shape), with copied weights.

    Matrices and kernels are trained, with the biases that are added straight after them. The result
    is checked against the function, and a primitive that no layer computes is refused by name.
    """
    _require_libraries()
    from ibpbench.suite.formats.jax.reader import read_function

    net = read_function(function, input_shape)
    if isinstance(net, Logits):
        warnings.warn(net.notice, stacklevel=2)
    return net


def to_jax(net: Net, apply: Callable[[Any, Any], Any], params: Any) -> Any:
    """A tree like `params`, in its own dtypes, for which `apply(tree, x)` is the function of `net`.

    `net` must have been read from `apply`, and may have been trained or saved since.
    """
    check_network(net)
    _require_libraries()
    from ibpbench.suite.formats.jax.reader import written_tree

    return written_tree(net.as_network(), apply, params)


def _require_libraries() -> None:
    get_backend("jax")  # which says what to do if JAX is missing
    import_extra("onnx", "onnx", "reading a JAX function")
