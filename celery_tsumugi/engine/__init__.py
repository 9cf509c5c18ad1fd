"""The rules. No Celery, no store, no clock, no random numbers.

A *rule* is a function that reads and changes a `Draft`. Everything with a timer also has a
``reconcile`` rule, which looks at its state, does what is due and sets the timer anew. Reconciling
is always safe, so whoever changes something merely wakes those whom it may concern.
"""
