"""The population of clients, and how it is read, split and stored."""
