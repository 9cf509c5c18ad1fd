"""Rules for whole runs: starting, aborting, resuming, deleting, schedules and events."""
