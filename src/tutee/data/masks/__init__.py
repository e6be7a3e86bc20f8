"""Masks: where they come from, and which of their values are classes."""
