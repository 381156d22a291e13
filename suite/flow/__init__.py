"""The gradient flow, with error control."""
