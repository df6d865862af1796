"""Stands in for a model when the demo has no key: a few rules behind OpenAI's chat API."""
