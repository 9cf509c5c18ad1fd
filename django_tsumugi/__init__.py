"""Django admin pages and a REST API for celery-tsumugi."""
