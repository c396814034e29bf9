"""The reporter keeps the ledger, reports to the control plane, and serves the status pages."""
