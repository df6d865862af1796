"""Claims a step, runs it with no lock held, and commits its outcome."""
