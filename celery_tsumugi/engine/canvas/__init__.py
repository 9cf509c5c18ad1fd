"""Rules for the nodes of a Celery canvas, and for what Celery's result backend must show."""
