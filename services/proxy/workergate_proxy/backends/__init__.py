"""A backend serves the admitted requests: the engine itself, or a hosted worker.py."""
