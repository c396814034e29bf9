"""Serving OpenAI's clients, which know nothing of tickets."""
