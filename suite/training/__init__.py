"""Training by steps and by gradient flow, on any backend."""
