"""The one table of a data set: each image with its part, its group and its targets, and what was left out."""
