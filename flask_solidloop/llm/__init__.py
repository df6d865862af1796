"""Models: providers, their dialects and their prices. Nothing here knows Flask or a database."""
