"""Uploads and webhooks, which the proxy leaves on disk when a job or a session ends."""
