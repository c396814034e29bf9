"""What the services share: settings, profiles, events, signals and wire formats."""

__version__ = "0.2.0"
