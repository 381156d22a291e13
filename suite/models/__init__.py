"""Networks by name or by a list of layers."""
