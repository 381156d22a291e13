"""Speed against other tools and against the hardware, as ratios within one interleaved run."""
