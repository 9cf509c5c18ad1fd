"""The builders of flows, workflows and performers, and their answers to the engine."""
