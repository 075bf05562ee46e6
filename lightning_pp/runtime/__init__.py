"""Ranks at work: process groups, transport, the executor and the gradient sums."""
