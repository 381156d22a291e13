"""What a sweep is asked to run: its settings, data, and grid of runs."""
