"""Turns users' values into stored text and back, and validates them by their annotations."""
