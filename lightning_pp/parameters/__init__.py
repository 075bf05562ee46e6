"""These modules keep each weight on its stages, fetch it for others, and reduce its gradient."""
