"""Proof that the backends agree with the float64 reference."""
