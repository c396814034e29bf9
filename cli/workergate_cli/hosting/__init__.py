"""Fetching, installing and starting the user's own code."""
