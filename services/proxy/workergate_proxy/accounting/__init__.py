"""Which requests are open, and the events that go to Redis."""
