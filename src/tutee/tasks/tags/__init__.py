"""Several labels for each image."""
