"""Runs the engine's rules against a store, and publishes what they decide. Start at `session`."""
