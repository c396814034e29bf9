"""The engine's side: connections to it, and one request from sending to its end."""
