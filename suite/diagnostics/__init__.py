"""Instruments that measure a network along a run: its Gram matrix, neurons and layers."""
