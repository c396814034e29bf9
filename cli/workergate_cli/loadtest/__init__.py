"""The load test behind `workergate load`."""
