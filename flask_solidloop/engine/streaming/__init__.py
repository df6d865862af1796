"""Carries live text and changes from workers to the viewers of a loop."""
