"""What the services tell each other through Redis: events, signals and the status."""
