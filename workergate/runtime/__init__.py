"""This package holds what every service needs: tasks, child processes, logs, files and HTTP."""
