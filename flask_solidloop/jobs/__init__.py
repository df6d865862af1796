"""Carries jobs to workers, by Dramatiq on PostgreSQL."""
