"""The server finds the handler for each HTTP request, and answers browsers' preflights."""
