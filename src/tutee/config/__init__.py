"""Typed settings, recipes, and defaults sized to the data."""
