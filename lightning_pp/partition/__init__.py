"""Cutting a step into chunks. Everything here runs in one process, with no communication."""
