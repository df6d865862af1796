"""The models and all SQL. Nothing here decides what runs next."""
