"""Sources, decoding, views and loading."""
