"""What is done with a backend and data: training, theory, certification, sweeps and reports."""
