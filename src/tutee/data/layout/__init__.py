"""What each image of a data set is for: training, scoring or a mask, and with which label."""
