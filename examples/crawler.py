"""A run that grows as it goes, by ``spawn``: ``python -m examples.crawler``.

It crawls a small site that it serves itself on loopback. Each page spawns a child for each link
that leads further down, so every page is fetched once, although the pages link back.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import ProxyHandler, build_opener

from celery import Celery

from celery_tsumugi import Args, Backoff, FlowBuilder, Tsumugi, context
from examples.local import local_worker, show

app = Celery("examples.crawler")
tsumugi = Tsumugi(app)


@tsumugi.performer(max_attempts=3, backoff=Backoff.fixed(0.2), timeout=30, concurrency=2)
def fetch(site: str, path: str) -> int:
    with build_opener(ProxyHandler({})).open(site + path) as response:
        page = response.read().decode()
    for link in re.findall(r'href="([^"]+)"', page):
        if below := re.fullmatch(re.escape(path) + r"([\w-]+)/", link, re.ASCII):
            context().spawn(below[1], fetch, Args(site, link))
    return len(page)


@tsumugi.flow(deadline=120)
def crawl(f: FlowBuilder[str]) -> None:
    f.node("home", fetch, input=Args(f.input, "/"))


class Site(BaseHTTPRequestHandler):
    links = {
        "/": ["/docs/", "/blog/", "/docs/"],
        "/docs/": ["/", "/docs/flows/", "/docs/runs/"],
        "/docs/flows/": ["/docs/runs/"],
        "/docs/runs/": ["/docs/flows/"],
        "/blog/": ["/", "/blog/hello/"],
        "/blog/hello/": ["/blog/"],
    }
    # Refused once, to show a retry.
    busy = {"/blog/"}

    def do_GET(self) -> None:
        if self.path in self.busy:
            self.busy.discard(self.path)
            self.send_error(503)
        elif self.path not in self.links:
            self.send_error(404)
        else:
            self.send_response(200)
            self.end_headers()
            for link in self.links[self.path]:
                self.wfile.write(f'<a href="{link}">{link}</a>'.encode())

    def log_message(self, format: str, *args: object) -> None:
        """Keeps requests off the terminal."""


@contextmanager
def serve() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def main() -> None:
    with local_worker(tsumugi), serve() as site:
        run = crawl.start(site, id="site")
        run.wait(timeout=60)
        show(run)
        nodes = list(run.nodes())
        print(f"{len(nodes)} pages in {sum(node.attempts for node in nodes)} attempts")


if __name__ == "__main__":
    main()
