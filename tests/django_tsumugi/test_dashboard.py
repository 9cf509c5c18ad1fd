import re

import pytest
import requests

from celery_tsumugi import ConfigurationError
from django_tsumugi.dashboard import serve
from tests.django_tsumugi.processes import background
from tests.django_tsumugi.shop import hidden_of

PROGRAM = """
import sys
from celery import Celery
from celery_tsumugi import Tsumugi
from django_tsumugi.dashboard import serve

tsumugi = Tsumugi(Celery(backend=f"db+sqlite:///{sys.argv[1]}", broker="memory://"))
tsumugi.define_workflow("remind").start(id="1")
serve(tsumugi, 0, print)
"""


def test_the_pages_open_only_behind_the_printed_token(tmp_path):
    log, announced = tmp_path / "log", re.compile(r"(http://127\.0\.0\.1:\d+)/\?token=(\S+)\n")
    arguments = "-c", PROGRAM, tmp_path / "store.sqlite"
    with (
        background(*arguments, log=log, ready=announced.search, TMPDIR=str(tmp_path)) as found,
        requests.Session() as browser,
    ):
        browser.trust_env = False
        site, token = found.groups()
        run = f"{site}/django_tsumugi/run/remind:1/"
        for url in site, run, f"{site}/login/", f"{site}/?token=", f"{site}/?token={token[:-1]}":
            assert browser.get(url).status_code == 403
        assert browser.get(found[0].strip(), headers={"Host": "other.test"}).status_code == 400

        page = browser.get(found[0].strip())
        assert page.url == f"{site}/django_tsumugi/overview/"
        assert "Workers: none is alive" in page.text
        page = browser.get(f"{site}/django_tsumugi/run/")
        assert "remind:1" in page.text
        for asset in re.findall(r'"(/static/[^"]+)"', page.text):
            assert browser.get(site + asset).status_code == 200
        assert browser.post(f"{run}cancel/").status_code == 403
        form = hidden_of(browser.get(f"{run}cancel/"))
        form["csrfmiddlewaretoken"] = re.search(r'"csrfmiddlewaretoken" value="(\w+)', page.text)[1]
        assert "CANCELLED" in browser.post(f"{run}cancel/", form).text
    assert log.read_text().count(token) == 1


def test_a_django_project_is_sent_to_its_own_admin(shop):
    with pytest.raises(ConfigurationError, match="its own admin"):
        serve(shop.tsumugi, 0, print)
