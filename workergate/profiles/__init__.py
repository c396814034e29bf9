"""What an engine is: the profile's schema, its file, and its routes with their hooks."""
