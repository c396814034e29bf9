"""The proxy's TLS certificate comes from the user's files, or is signed by the control plane."""
