"""The client's side: which handler a request goes to, and the certificate."""
