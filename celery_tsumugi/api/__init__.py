"""The objects that users hold: `Tsumugi`, flows, runs and their statuses."""
