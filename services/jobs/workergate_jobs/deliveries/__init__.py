"""This package sends the uploads and webhooks that are due when a job or a session ends."""
