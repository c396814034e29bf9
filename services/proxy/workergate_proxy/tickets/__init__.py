"""This package checks that a request comes with a valid, unused ticket."""
