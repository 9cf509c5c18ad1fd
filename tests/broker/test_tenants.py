"""What a custom `amqp` class takes from the caller stays with that caller's run."""


def test_each_run_has_its_own_tenant_whoever_sends_its_messages(new_cluster):
    c = new_cluster("tenants")
    c.worker()
    # They share a key, so the end of one run's node sends another run's.
    cases = {"a": ("acme", 0), "b": (None, 0), "c": ("corp", 0), "d": ("late", 0.2)}
    runs = []
    for mark, (tenant, delay) in cases.items():
        c.current.tenant = tenant
        runs.append(c.twice.start(mark, delay=delay))
    c.kit.open("go")
    for run, (mark, (tenant, _)) in zip(runs, cases.items(), strict=True):
        run.wait(60)
        assert c.kit.effects(mark) == [(tenant,)] * 2
