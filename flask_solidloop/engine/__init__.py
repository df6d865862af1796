"""Runs loops. Start at `turn_step.py` for a model turn, and at `next_step.py` for what follows."""
