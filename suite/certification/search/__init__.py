"""Untrusted searches, which propose counterexamples, multipliers and splits."""
