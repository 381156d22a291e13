"""Loading and saving a network, in the format that the file's extension names."""

import importlib
import os
import warnings
from pathlib import Path
from types import ModuleType

from ibpbench.backends.network.networks import Net, Network, TwoLayerNet
from ibpbench.errors import InputError
from ibpbench.extras import import_extra
from ibpbench.suite.files import require_file
from ibpbench.suite.formats.logits import Logits
from ibpbench.suite.formats.native import read_native, write_native
from ibpbench.suite.formats.packed import read_unpacked

NATIVE_SUFFIX = ".safetensors"
ONNX_SUFFIX = ".onnx"
_PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".ckpt")


def load_model(path: str | os.PathLike[str]) -> Net:
    """The network in a .safetensors file that ibpbench wrote, or in an .onnx or .onnx.gz file.

    An operator that the layers of a `Network` cannot express exactly is refused by name. A final
    Softmax, LogSoftmax or Sigmoid does not change the class, and is left out with a warning.
    """
    net = read_model(path)
    if isinstance(net, Logits):
        warnings.warn(f"{path}: {net.notice}", stacklevel=2)
    return net


def read_model(path: str | os.PathLike[str]) -> Net:
    """As `load_model`, but with no warning that a final Softmax or Sigmoid was left out."""
    return read_unpacked(Path(path), _read_plain)


def _read_plain(file: Path) -> Net:
    require_file(file)
    if file.suffix.lower() in _PICKLE_SUFFIXES:
        raise InputError(
            f"{file} is not opened, because unpickling can run code: load the module in Python, "
            f'and call ib.save_model(ib.from_torch(module, input_shape), "net{NATIVE_SUFFIX}")'
        )
    return _onnx_module("reader").read_onnx(file) if _is_onnx(file) else read_native(file)


def save_model(net: Net, path: str | os.PathLike[str]) -> None:
    """Write `net` to a .safetensors file, which keeps everything, or to an .onnx file.

    A file that is already there is replaced only once the new one is complete.
    """
    if not isinstance(net, TwoLayerNet | Network):
        raise InputError(f"net must be a TwoLayerNet or a Network, not {type(net).__name__}")
    file = Path(path)
    write = _onnx_module("writer").write_onnx if _is_onnx(file) else write_native
    write(net, file)
    if isinstance(net, Logits):
        warnings.warn(f"{file}: {net.notice}", stacklevel=2)


def _is_onnx(file: Path) -> bool:
    if file.suffix.lower() not in (NATIVE_SUFFIX, ONNX_SUFFIX):
        raise InputError(
            f"{file}: a model's file name must end in {NATIVE_SUFFIX} or {ONNX_SUFFIX} "
            "(export other tools' models to ONNX)"
        )
    return file.suffix.lower() == ONNX_SUFFIX


def _onnx_module(name: str) -> ModuleType:
    import_extra("onnx", "onnx", "an ONNX file")
    return importlib.import_module(f"ibpbench.suite.formats.onnx.{name}")
