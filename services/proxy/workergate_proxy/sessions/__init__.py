"""A session reserves the worker for one client, across several requests."""
