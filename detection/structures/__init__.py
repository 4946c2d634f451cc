"""The Instances container and the NumPy box operations that all other packages share."""
