"""The proxy: tickets, admission, the queue, forwarding and sessions."""
