"""This package reads the bodies of requests and replies: JSON, token counts and errors."""
