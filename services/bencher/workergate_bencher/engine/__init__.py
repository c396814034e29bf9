"""Whether the engine is loading, ready or failed, from its probes, log and metrics."""
