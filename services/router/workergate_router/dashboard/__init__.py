"""This package serves the fleet's page, which gets its data from /fleet and /v1/usage."""
