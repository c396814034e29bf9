"""Requests that outlive their client's connection, and the proxy itself."""
