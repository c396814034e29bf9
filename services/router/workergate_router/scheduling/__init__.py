"""The scheduler decides which worker a request goes to. It does no I/O."""
