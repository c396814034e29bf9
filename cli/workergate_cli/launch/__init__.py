"""This package starts the services and the engine as processes, and keeps them running."""
