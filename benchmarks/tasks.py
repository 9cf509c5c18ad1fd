"""The no-op tasks that every contender runs."""

import redis


def register(app):
    done = redis.Redis.from_url(app.conf.bell_url)

    @app.task(name="noop")
    def noop(*_):
        pass

    @app.task(name="hop", ignore_result=True)
    def hop(left):
        """A chain by hand. The last one rings."""
        if left > 1:
            hop.delay(left - 1)
        else:
            done.rpush("done", 1)

    return noop, hop
