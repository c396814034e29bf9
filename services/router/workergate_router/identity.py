"""Vast's clients know this router by its one endpoint."""

ENDPOINT_NAME = "local"
ENDPOINT_ID = 1
