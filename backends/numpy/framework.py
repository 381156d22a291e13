"""What the reference provides."""

from ibpbench.backends.loader import Framework
from ibpbench.backends.numpy import layered, runtime, two_layer

FRAMEWORK = Framework(
    runtime=runtime.Runtime,
    gpu_count=lambda: 0,
    no_gpu_remedy="the reference runs on the CPU only",
    two_layer=two_layer.load,
    clips_two_layer=True,
    layer_kernels=layered.Kernels,
    ops=None,
)
