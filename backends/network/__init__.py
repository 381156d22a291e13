"""What a network is, as plain data, and what it may be given. It has no arithmetic of a pass."""
