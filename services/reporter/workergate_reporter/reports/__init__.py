"""What the control plane is told, and when."""
