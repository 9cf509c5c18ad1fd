"""The rules of flows and workflows. They use no Celery, no store, no clock and no random numbers.

A *rule* is a function that reads and changes a `Draft`. Every node, run, lane, schedule and worker
has a timer, and a ``reconcile`` rule that looks at its state, does what is due and sets the timer
anew. Reconciling is always safe, so a rule that changes something only wakes whatever that may
concern.
"""
