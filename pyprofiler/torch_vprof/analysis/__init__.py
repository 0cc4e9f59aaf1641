"""Decides what the evidence in traces means. Needs no torch."""
