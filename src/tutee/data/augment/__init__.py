"""Random views of an image: the draws, and the renderers that carry them out."""
