"""Bounds on a general network over boxes of inputs, written once for every framework."""
