"""Showing that a set-up computes the same training as a plain reference: record, replay, compare."""
