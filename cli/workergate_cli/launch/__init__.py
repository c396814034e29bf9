"""Starting the services and the engine as processes, and keeping them running."""
