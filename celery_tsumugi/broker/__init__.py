"""Sends messages through Celery, and reads how full its queues are."""
