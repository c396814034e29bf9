"""This package runs the benchmark as an RQ job, and stores and shares its score."""
