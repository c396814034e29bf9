"""This package decides from probes, log and metrics if the engine is loading, ready or failed."""
