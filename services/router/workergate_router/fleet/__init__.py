"""The workers that the router has heard from. All here is rules: the time is passed in."""
