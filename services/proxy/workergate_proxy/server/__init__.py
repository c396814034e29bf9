"""The client's side: connections, TLS, request bodies and writing replies."""
