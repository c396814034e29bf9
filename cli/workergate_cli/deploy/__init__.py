"""This package makes an endpoint on Vast match its file, for `deploy` and `undeploy`."""
