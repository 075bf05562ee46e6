"""These modules hold the private names of torch and Lightning that the package uses, and the means to patch both."""
