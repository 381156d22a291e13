"""The forward pass, noise and optimisers, written once over a framework's operations."""
