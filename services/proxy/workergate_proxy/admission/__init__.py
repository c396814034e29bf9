"""This package decides whether the worker can take a request, and queues those that it takes."""
