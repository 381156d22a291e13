"""Choosing and grouping saved runs, and reading their figures."""
