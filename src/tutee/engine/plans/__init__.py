"""Where and in what order a method's passes run."""
