"""The `workergate` command."""
