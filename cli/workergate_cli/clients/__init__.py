"""Calling a control plane and a worker, as their clients do."""
