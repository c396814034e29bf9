"""The ledger: the proxy's events, added up and kept in Redis."""
