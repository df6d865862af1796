"""A tool call: one attempt at it, and what follows from its result."""
