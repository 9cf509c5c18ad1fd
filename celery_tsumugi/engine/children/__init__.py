"""Rules for what a node adds to its run: fan-outs' items, spawned children and subflows."""
