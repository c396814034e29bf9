"""The job service keeps the fleet's jobs. The router authenticates them, and sends their runs."""
