"""Turns a Celery signature into the nodes of a run, and reads what those nodes store."""
