"""Builds, loads and drives the C++ recorder. The only part that imports torch."""
