"""The views behind the admin pages."""
