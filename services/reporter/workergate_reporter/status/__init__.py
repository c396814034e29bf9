"""What the operator is shown: the status page, its JSON and the metrics."""
