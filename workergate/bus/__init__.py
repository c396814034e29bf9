"""This package defines what the services share through Redis: events, signals and the status."""
