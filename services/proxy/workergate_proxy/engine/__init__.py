"""The engine's side: connections to it, and one job from sending to its end."""
