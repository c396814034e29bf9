"""Hooks of the built-in engines, named by the profiles in `config/engines`."""
