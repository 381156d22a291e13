"""What the PyTorch backend provides."""

from functools import partial

from ibpbench.backends.layered.kernels import Kernels
from ibpbench.backends.loader import Framework
from ibpbench.backends.torch import clipped, ops, runtime

FRAMEWORK = Framework(
    runtime=runtime.Runtime,
    gpu_count=runtime.gpu_count,
    no_gpu_remedy=runtime.NO_GPU_REMEDY,
    two_layer=clipped.load,
    clips_two_layer=True,
    layer_kernels=partial(Kernels, ops),
    ops=ops,
)
