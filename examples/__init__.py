"""Small programs that need no server. Run one from the checkout: ``python -m examples.demo``."""
