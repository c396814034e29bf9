"""This package tracks the open requests, and writes their events to Redis for the reporter."""
