"""Reading JAX functions."""
