"""Rules for one node, from the decision that it runs to the end of its last attempt."""
