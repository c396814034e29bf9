"""The host runs a user's worker.py against the real `vastai` package, and serves its callbacks.

This runs in the user's Python, so it imports only the standard library, aiohttp and `vastai`.
"""
