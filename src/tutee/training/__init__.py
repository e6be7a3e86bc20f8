"""From a request to trained weights: resolving, building, one step, the loop, and evaluation along the way."""
