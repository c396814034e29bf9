"""This package reads profiles, which describe an engine, its routes and their hooks."""
