"""The router: a control plane and a gateway for the workers of one host or cluster."""
