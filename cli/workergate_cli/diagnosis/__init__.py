"""This package holds the checks of `workergate doctor`."""
