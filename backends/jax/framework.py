"""What the JAX backend provides."""

from functools import partial

from ibpbench.backends.jax import ops, runtime, two_layer
from ibpbench.backends.layered.kernels import Kernels
from ibpbench.backends.loader import Framework

FRAMEWORK = Framework(
    runtime=runtime.Runtime,
    gpu_count=runtime.gpu_count,
    no_gpu_remedy=runtime.NO_GPU_REMEDY,
    two_layer=two_layer.load,
    clips_two_layer=False,
    layer_kernels=partial(Kernels, ops),
    ops=ops,
)
