"""This package is the `workergate` command."""
