"""A model turn: one request to a model, and what follows from its reply."""
