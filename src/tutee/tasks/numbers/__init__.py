"""A number for each image, with an interval."""
