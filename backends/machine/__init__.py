"""The machine: its cards, cores and memory."""
