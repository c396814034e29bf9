"""The router: a control plane for one host."""
