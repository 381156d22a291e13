"""asv benchmarks: thin classes over the functions that the command line calls."""
