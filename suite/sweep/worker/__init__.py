"""What a worker does with one run: check, train and score it."""
