"""The checks of `workergate doctor`."""
