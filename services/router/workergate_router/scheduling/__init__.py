"""The scheduler decides which worker a request goes to."""
