"""Building the per-engine images."""
