"""Formats of messages that are decoded where they are read, and travel on as columns."""
