"""Sweeps: from an experiment to a grid of runs, computed here or elsewhere, and saved."""
