"""The parts of `workergate bench`."""
