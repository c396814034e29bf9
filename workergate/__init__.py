"""What the services share: settings, profiles, events, signals and wire formats."""
