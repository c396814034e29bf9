"""What any service needs to run: its life, children, logs, files and HTTP."""
