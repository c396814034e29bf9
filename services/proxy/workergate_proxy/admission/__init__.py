"""Whether there is room for a request, and the queue in which it waits."""
