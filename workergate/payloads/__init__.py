"""The bytes of requests and replies: JSON, forms, and errors inside a reply."""
