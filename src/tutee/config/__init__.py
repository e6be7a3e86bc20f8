"""The settings and defaults that belong to no one method."""
