"""This package holds the hooks that the built-in profiles in `config/engines` name."""
