"""Implements steps. Their results are stored, so a replay of the function does not repeat them."""
