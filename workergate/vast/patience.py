"""This module records how long clients wait for a reply."""

# Vast's, OpenAI's and Anthropic's clients all give up after this long, and send the request again.
CLIENT_PATIENCE_S = 600
