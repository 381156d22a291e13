"""Reading and writing torch modules."""
