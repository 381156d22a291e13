"""Saved runs as something to read: tables, figures and a web page."""
