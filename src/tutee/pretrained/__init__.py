"""Models that were trained elsewhere: finding, converting and loading them."""
