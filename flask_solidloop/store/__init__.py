"""The models and the engine's SQL. Nothing here decides what runs next."""
