"""This package decides what the control plane is told, and when."""
