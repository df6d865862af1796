"""A locked loop: the ways in which it changes, what runs next, and how that is committed."""
