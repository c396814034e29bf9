"""This package serves the status page, its JSON and the metrics to the operator."""
