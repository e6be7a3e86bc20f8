"""Which images show the same thing, and the splits that keep those together."""
