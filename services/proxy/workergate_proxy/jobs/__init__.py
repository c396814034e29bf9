"""A job is a stored request that outlives its client's connection, and the proxy itself."""
