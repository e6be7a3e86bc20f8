"""Measures of a backbone's features."""
