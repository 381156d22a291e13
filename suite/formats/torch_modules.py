"""Networks from and to `torch.nn.Module`s. torch is imported only when one of these is called."""

from typing import Any

from ibpbench.backends.networks import Net
from ibpbench.backends.registry import get_backend
from ibpbench.checks import require_type


def to_torch(net: Net) -> Any:
    """`net` as a `torch.nn.Sequential` in eval mode on the CPU, with copied weights.

    It takes a batch of shape (n, *net.input_shape), and gives (n, net.outputs).
    """
    require_type("net", net, Net, "a TwoLayerNet or a Network")
    get_backend("torch")  # which says what to do if torch is missing
    from ibpbench.backends.torch.module_writer import write_module

    return write_module(net.as_network())
