"""Plain data: shapes, records, states, options, transactions and the value codec."""
