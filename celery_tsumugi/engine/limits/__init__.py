"""Rules that hold work back: groups, caps, rates and pauses."""
