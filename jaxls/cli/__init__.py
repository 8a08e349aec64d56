"""Flag parsing and error reporting, shared by all commands."""
