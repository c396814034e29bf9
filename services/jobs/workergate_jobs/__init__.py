"""The job service stores requests, sends them later through its front, and delivers the results."""
