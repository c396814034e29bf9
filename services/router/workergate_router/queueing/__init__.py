"""Requests wait here, and not at a worker. This package decides who goes next."""
