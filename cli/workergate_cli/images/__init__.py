"""This package builds the per-engine images."""
