"""The Celery worker's side: what its main process and its pool's processes do for a run."""
