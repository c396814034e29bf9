"""Measuring the engine. Only the short-lived job and `workergate bench` import this."""
