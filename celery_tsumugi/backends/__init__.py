"""Opens the store that stands behind Celery's result backend."""
