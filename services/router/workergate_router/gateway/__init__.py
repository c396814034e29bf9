"""The gateway serves clients that have no ticket. `handler.py` is the path of a request."""
