"""Deciding whether a point lies in its box and breaks a claim."""
