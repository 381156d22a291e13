"""The trusted base of every certificate. It imports no search. See docs/proofs.md."""
