"""What the code of release 0.1.0 reads in today's messages."""

import json
import subprocess
import sys

from celery_tsumugi.broker import message_format
from celery_tsumugi.model.messages import Entry
from tests.upgrade.test_rolling import old_root  # noqa: F401

READ = """
import json, sys
from celery_tsumugi.worker import wire
for message in json.load(sys.stdin):
    print(json.dumps([wire.entries(message)[0].ticket, wire.with_additions(message, [1], {})]))
"""


def test_an_old_worker_reads_a_message_rightly_or_takes_it_for_stale(old_root):  # noqa: F811
    entries = [Entry("run", "node", "ticket", "{}", "{}")]
    sent = [([1], {}), (["acme", 1], {"by": "me"}), ([2], {})]
    messages = [message_format.envelope(entries)] + [
        message_format.envelope(
            entries, message_format.changes_between(([1], {}), each), asked=True
        )
        for each in sent
    ]
    command = [sys.executable, "-c", READ]
    output = subprocess.check_output(command, cwd=old_root, input=json.dumps(messages), text=True)
    *read, (ticket, _) = map(json.loads, output.splitlines())
    assert read == [["ticket", list(each)] for each in (sent[0], sent[0], sent[1])]
    assert ticket != "ticket"
    assert message_format.entries(messages[-1]) == entries
