"""The reporter: the ledger, every report to the control plane, and the status pages."""
