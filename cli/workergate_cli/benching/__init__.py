"""This package does the work of `workergate bench`."""
