"""What the proxy and the router share: serving clients within limits, and calling onwards."""
