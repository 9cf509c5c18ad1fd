"""A workflow that sleeps between its steps: ``python -m examples.onboarding``.

The function runs again from the top after its sleep, yet the welcome goes out once.
"""

import tempfile
from datetime import timedelta
from pathlib import Path

from celery import Celery
from pydantic import BaseModel

from celery_tsumugi import Step, Tsumugi
from examples.local import local_worker, show

app = Celery("examples.onboarding")
tsumugi = Tsumugi(app)


class Signup(BaseModel):
    user_id: int
    # Stands in for a mail service and a database.
    folder: Path
    settle: timedelta = timedelta(days=3)


def send_mail(signup: Signup, subject: str) -> None:
    with open(signup.folder / "outbox", "a") as outbox:
        outbox.write(f"To user {signup.user_id}: {subject}\n")


def has_logged_in(signup: Signup) -> bool:
    return (signup.folder / f"login-{signup.user_id}").exists()


@tsumugi.workflow(group=lambda signup: signup.user_id, max_attempts=3)
def onboarding(signup: Signup, step: Step) -> bool:
    step.do("welcome", send_mail, signup, "Welcome")
    step.wait("settle", signup.settle)
    engaged = step.do("check", has_logged_in, signup)
    if not engaged:
        step.do("remind", send_mail, signup, "Need a hand?")
    return engaged


def main() -> None:
    with tempfile.TemporaryDirectory() as name, local_worker(tsumugi):
        folder = Path(name)
        (folder / "login-1").touch()
        signups = [Signup(user_id=n, folder=folder, settle=timedelta(seconds=1)) for n in (1, 2)]
        for run in [onboarding.start(signup, id=signup.user_id) for signup in signups]:
            run.wait(timeout=60)
            show(run)
        print((folder / "outbox").read_text(), end="")


if __name__ == "__main__":
    main()
