"""Jobs on disk, where the proxy keeps them and the reporter finds what it is to deliver."""
