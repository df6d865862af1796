"""The SQL that the engine runs, as one named function for each statement."""
