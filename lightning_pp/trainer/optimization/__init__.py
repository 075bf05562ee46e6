"""These modules accumulate and scale gradients, and step the optimizer."""
