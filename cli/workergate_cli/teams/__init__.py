"""This package edits the teams' keys, and prints their usage and the fleet that they share."""
