"""A team is the name of an API key. This package holds the teams' keys, limits and usage."""
