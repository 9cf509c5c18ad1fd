"""Read, decide, commit, and then publish. It is handed a store and a publisher."""
