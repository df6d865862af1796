"""Durable LLM agents for Flask, on your own PostgreSQL."""
