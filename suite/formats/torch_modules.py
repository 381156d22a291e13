"""Networks from and to `torch.nn.Module`s. torch is imported only when one of these is called."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ibpbench.backends.network.inputs import check_network
from ibpbench.backends.network.networks import Net, Network
from ibpbench.backends.registry import get_backend
from ibpbench.suite.formats.readings import DROPPED_SOFTMAX

if TYPE_CHECKING:
    from ibpbench.suite.formats.torch.live import Bounded


def from_torch(module: Any, input_shape: Sequence[int]) -> Network:
    """The function of `module` in eval mode, on examples of `input_shape`, with copied weights.

    Batch norm stays trainable, and a layer with a parameter that needs no gradient is frozen. The
    result is checked against the module, and what no layer computes is refused by name. A warning
    names any weights that will train otherwise than in the module.
    """
    get_backend("torch")  # which says what to do if torch is missing
    from ibpbench.suite.formats.torch.reader import checked_reading

    net, _, differences = checked_reading(module, input_shape)
    if net.squashing:
        warnings.warn(DROPPED_SOFTMAX, stacklevel=2)
    if differences:
        warnings.warn(
            "the network has the module's function, but will not train as the module does: "
            + "; ".join(differences),
            stacklevel=2,
        )
    return net


def to_torch(net: Net, *, into: Any = None) -> Any:
    """`net` as a `torch.nn.Sequential` in eval mode on the CPU, with copied weights.

    It takes a batch of shape (n, *net.input_shape), and gives (n, net.outputs).

    `into` is a module like the one that `net` was read from. It is then given the weights and the
    statistics of `net`, in its own dtype, and returned. If it cannot hold them it is left as it is.
    """
    check_network(net)
    get_backend("torch")
    from ibpbench.suite.formats.torch.live import write_into
    from ibpbench.suite.formats.torch.writer import write_module

    if into is None:
        return write_module(net.as_network())
    write_into(into, net.as_network())
    return into


def bounded(module: Any, input_shape: Sequence[int]) -> "Bounded":
    """IBP and CROWN-IBP for a live `module`, with gradients for its own parameters.

    It takes what `from_torch` takes, except for weights that are computed from parameters.
    """
    get_backend("torch")
    from ibpbench.suite.formats.torch.live import Bounded

    return Bounded(module, input_shape)
