"""What tests ask of a worker process, which cannot import a test file."""

import jax

import ibpbench as ib


def cards_that_jax_would_open(station, specs):
    ib.get_backend("jax")
    return jax.config.jax_platforms, jax.config.read("jax_cuda_visible_devices")
