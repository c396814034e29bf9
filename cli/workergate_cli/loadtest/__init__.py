"""This package does the work of `workergate load`."""
