"""For Django's test runner. Each test finds the store empty, whichever ran before it."""

from django.test import TestCase, TransactionTestCase

from config import tsumugi
from depot.flows import renames


class Starts:
    def test_one(self):
        self.assertEqual(tsumugi.runs(), [])
        run = renames.start([], id="same")
        self.assertTrue(run.created)
        run.cancel()
        self.assertEqual([status.id for status in tsumugi.runs()], [run.id])

    test_two = test_one


class InATransaction(Starts, TestCase):
    def test_on_commit(self):
        with self.captureOnCommitCallbacks(execute=True):
            renames.start_on_commit([])
            self.assertEqual(tsumugi.runs(), [])
        self.assertEqual(len(tsumugi.runs()), 1)


class WithCommits(Starts, TransactionTestCase):
    def test_wait(self):
        with self.assertRaises(TimeoutError):
            renames.start([], delay=3600).wait(0.05)
