"""This package follows each request during the load, from its sending to its record."""
