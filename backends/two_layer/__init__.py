"""The paper's two-layer network, by closed forms."""
