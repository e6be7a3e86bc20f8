"""From a backbone and images to features: the backbone type, the extractor, the input size, and neighbours."""
