"""Image groups, duplicate detection, splits, and the leak-free partitions for training and evaluation."""
