"""Asks today's agent for each turn of a stored conversation, and finds where it first departs."""
