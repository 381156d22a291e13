"""Saved runs: their record, and the folder that holds them."""
