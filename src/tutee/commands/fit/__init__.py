"""`tutee fit`: a classifier or a segmenter from a backbone and labelled images."""
