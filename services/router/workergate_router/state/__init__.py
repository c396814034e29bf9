"""This package keeps the state that outlives a router, and that several routers share."""
