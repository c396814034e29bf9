"""This package adds up the proxy's events into the ledger, and keeps the ledger in Redis."""
