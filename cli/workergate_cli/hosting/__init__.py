"""This package fetches, installs and starts the user's own code."""
