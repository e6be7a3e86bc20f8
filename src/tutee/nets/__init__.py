"""Backbone adaptors, heads and decoders, as lists of stages."""
