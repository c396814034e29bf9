"""The control plane serves Vast's clients and the workers: tickets, reports and certificates."""
