import secrets
import signal
import subprocess
import sys

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import BaseCommand, call_command

from shop.flows import checkout, follow_up, wholesale


class Command(BaseCommand):
    help = "Runs a worker and the admin on loopback, with a few runs to look at."

    def add_arguments(self, parser):
        parser.add_argument("--port", type=int, default=8000)

    def handle(self, *, port, **options):
        call_command("migrate", verbosity=0)
        password = secrets.token_urlsafe(9)
        user, _ = User.objects.get_or_create(username="admin", is_staff=True, is_superuser=True)
        user.set_password(password)
        user.save()

        checkout.start({"customer": "Ann"}, id="order-1041")
        checkout.start({"customer": "Bo", "parcels": 12, "flaky_gateway": True}, id="order-1042")
        wholesale.start({"customer": "Chiyo", "parcels": 40}, id="order-1043")
        follow_up.start("Ann", id="order-1041")
        checkout.upsert_schedule("subscription", cron="*/10 * * * *", input={"customer": "Dev"})

        # So that a plain `kill` stops the worker too.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        command = [sys.executable, "-m", "celery", "-q", "-A", "config", "worker", "-c", "2"]
        # The tasks that fail on purpose would scroll the password away.
        command += ["--loglevel", "CRITICAL"]
        with subprocess.Popen(command, cwd=settings.BASE_DIR) as worker:
            try:
                self.stdout.write(
                    f"Open http://127.0.0.1:{port}/ as admin, password {password}\n\n"
                )
                self.stdout.flush()
                call_command("runserver", f"127.0.0.1:{port}", use_reloader=False)
            finally:
                worker.terminate()
