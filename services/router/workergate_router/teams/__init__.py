"""A team is the name of an API key. This package holds the keys, and what each team has used."""
