"""The REST API, on django-ninja."""
