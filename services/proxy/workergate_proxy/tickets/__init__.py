"""Whether a request comes with a valid, unused ticket."""
