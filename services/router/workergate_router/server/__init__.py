"""Which handler a request goes to, and what browsers are told."""
