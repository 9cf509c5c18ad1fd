"""Remembered steps, and the replay that finds them again."""
