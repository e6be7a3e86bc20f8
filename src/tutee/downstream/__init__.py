"""What is done with a trained model: evaluating it, embedding images, and exporting it."""
