"""Plain data: shapes, records, keys, states, options and the transaction."""
