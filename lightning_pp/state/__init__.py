"""A step runs several times for a batch. These modules make what it does to the module's state count once."""
