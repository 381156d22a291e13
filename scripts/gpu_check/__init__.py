"""The stages of `scripts/check-gpu`."""
