"""The proxy's TLS certificate: given in files, or signed by the control plane."""
