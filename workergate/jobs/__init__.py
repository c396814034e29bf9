"""The proxy and the gateway start the job service, and talk to it, through this package."""
