"""Serving the clients that know nothing of tickets, such as OpenAI's and Anthropic's."""
