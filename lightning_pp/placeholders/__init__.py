"""A placeholder is a tensor whose values are not in memory. These modules make them, and give them values."""
