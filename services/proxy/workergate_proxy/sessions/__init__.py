"""Clients' reservations of the worker."""
