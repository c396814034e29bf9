"""This package holds Vast's addresses, wire formats and ticket signatures."""
