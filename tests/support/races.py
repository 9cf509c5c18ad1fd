def during_commit(rig, rival):
    """Runs ``rival`` after the next writer has decided, and before its commit reaches the store.

    Gives a list that will hold the rival's result.
    """
    transact, results = rig.store.transact, []

    def interposing(transaction):
        if transaction.writes:
            rig.store.transact = transact
            results.append(rival())
        return transact(transaction)

    rig.store.transact = interposing
    return results
