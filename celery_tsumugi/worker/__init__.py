"""All that touches Celery's insides."""
