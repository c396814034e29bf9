"""This package measures the engine, for the benchmark's job process and `workergate bench`."""
