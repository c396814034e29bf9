"""A target sends a request onwards, and says how that attempt ended."""
