"""What every part stands on: errors, keyed randomness, files and outputs, the cache, and devices."""
