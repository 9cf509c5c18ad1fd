"""Honours a task's own ``apply_async``, which may change, defer or decline a message."""
