"""Renders the results of analysis. Nothing here analyses."""
