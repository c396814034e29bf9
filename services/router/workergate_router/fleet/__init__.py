"""The fleet is the workers that report to the router. This package does no I/O."""
