"""`Flow` and `Workflow`, which add starting and scheduling to the classes of `definition`."""

from collections.abc import Callable, Mapping
from datetime import datetime, timedelta, tzinfo
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from celery.schedules import crontab

from celery_tsumugi.api import acting, backfills, input_schema, overview, starting
from celery_tsumugi.api.run import Run
from celery_tsumugi.api.starting import FlowStart, NodeStart
from celery_tsumugi.api.status import Progress, ScheduleStatus
from celery_tsumugi.body.context import context
from celery_tsumugi.body.coroutines import run_to_end
from celery_tsumugi.body.execution import IncompatibleInputError
from celery_tsumugi.body.steps.earlier import has_begun
from celery_tsumugi.definition import beat, binding
from celery_tsumugi.definition.flows import FlowDefinition
from celery_tsumugi.definition.handlers import HandledWorkflow
from celery_tsumugi.definition.runnable import I, R_co, Runnable, refusing
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.runs import cron as cron_times
from celery_tsumugi.engine.runs import schedules
from celery_tsumugi.errors import InvalidInputError
from celery_tsumugi.model.names import Id, check_id, check_text
from celery_tsumugi.model.options import check_option
from celery_tsumugi.model.records import ScheduleRecord
from celery_tsumugi.runtime import Runtime

F = TypeVar("F", bound=Callable[..., Any])


class Startable(Runnable[I, R_co]):
    runtime: Callable[[], Runtime]

    # A bare `@shared_task` takes only callables, and `DecoratorOrder` must get to see the mistake.
    if not TYPE_CHECKING:
        # Django's templates would otherwise call it.
        do_not_call_in_templates = True

        def __call__(self, *args, **kwargs):
            raise TypeError(f"{self!r} cannot be called; use its start(), or testing.run_locally()")

    def input_schema(self) -> dict[str, Any]:
        """The input's JSON Schema. It allows anything for a type that JSON cannot describe."""
        return input_schema.describe(self.input_type)

    def upsert_schedule(
        self,
        id: Id,
        *,
        cron: str | crontab | timedelta,
        input: I | Mapping[str, Any] | None = None,
        tz: str | tzinfo | None = None,
        group: Id | None = None,
        priority: int | None = None,
        skip_if_running: bool = True,
    ) -> None:
        """Creates or changes a schedule. It is safe to call at every boot."""
        runtime = self.runtime()
        with refusing(InvalidInputError, f"schedule {id!r} of {self.name!r}"):
            schedule_id = check_id(id, "its id")
            zone = str(tz or beat.zone_of(cron) or runtime.registry.app.timezone)
            pattern = beat.pattern_of(cron)
            cron_times.check(pattern, zone, runtime.scheduler.now())
            wanted = ScheduleRecord(
                cron=pattern,
                tz=zone,
                group=check_text(schedule_id if group is None else group, "group"),
                priority=None if priority is None else check_option("priority", priority),
                skip_if_running=bool(skip_if_running),
            )
        value = self.validate(input)
        wanted.input = binding.launch_runnable(
            runtime.registry, self, value, group=wanted.group
        ).input
        action = acting.action("upsert_schedule", f"{self.name}:{schedule_id}", cron=pattern)
        acting.change(
            runtime, action, lambda d: schedules.upsert(d, self.name, schedule_id, wanted)
        )

    def remove_schedule(self, id: Id) -> bool:
        """Removes a schedule, and returns whether there was one. Its runs go on."""
        return self._change_schedule("remove_schedule", id, schedules.remove)

    def pause_schedule(self, id: Id) -> bool:
        """It fires no more until `unpause_schedule`, even after an upsert. False if it was so."""
        return self._change_schedule(
            "pause_schedule", id, partial(schedules.set_paused, paused=True)
        )

    def unpause_schedule(self, id: Id) -> bool:
        """It goes on with its next occurrence from now. False if it was not paused."""
        rule = partial(schedules.set_paused, paused=False)
        return self._change_schedule("unpause_schedule", id, rule)

    def _change_schedule(self, name: str, id: Id, rule: Callable[[Draft, str, str], bool]) -> bool:
        schedule_id = _schedule_id(id)
        action = acting.action(name, f"{self.name}:{schedule_id}")
        return acting.change(self.runtime(), action, lambda d: rule(d, self.name, schedule_id))

    def backfill(self, id: Id, start: datetime, end: datetime) -> list[Run[R_co]]:
        """Starts a run for each past occurrence that has none, oldest first, and returns those.

        ``start`` and ``end`` both count.
        """
        return backfills.Backfill(self.runtime(), self.name, _schedule_id(id), start, end).whole()

    def backfill_piece(
        self, id: Id, start: datetime, end: datetime, *, cursor: str | None = None
    ) -> Progress:
        """As `backfill`, but short enough for a web request. ``next`` is the next ``cursor``."""
        backfill = backfills.Backfill(self.runtime(), self.name, _schedule_id(id), start, end)
        return backfill.piece(cursor)

    def run_schedule(self, id: Id, *, suffix: Id | None = None) -> Run[R_co]:
        """Starts a run as the schedule would, now. The next firing stays as it is.

        ``suffix`` ends the run's id. While that run is kept, another call with it gives that run.
        """
        runtime, schedule_id = self.runtime(), _schedule_id(id)
        with refusing(InvalidInputError):
            ending = "" if suffix is None else check_id(suffix, "suffix")
        return starting.create(
            runtime,
            lambda d: schedules.fire_now(d, self.name, schedule_id, ending),
            acting.action("run_schedule", "", schedule=schedule_id),
        )

    def schedules(self) -> list[ScheduleStatus]:
        return self.runtime().read(partial(overview.schedules, runnable=self))


def _schedule_id(id: Id) -> str:
    with refusing(InvalidInputError):
        return check_id(id, "a schedule's id")


class Flow(FlowDefinition[I, R_co], Startable[I, R_co]):
    """A DAG of tasks, made by ``@tsumugi.flow``."""

    def start(
        self, input: I | Mapping[str, Any] | None = None, **options: Unpack[FlowStart]
    ) -> Run[R_co]:
        return starting.prepare(self.runtime(), self, input, options)()

    def start_on_commit(
        self,
        input: I | Mapping[str, Any] | None = None,
        *,
        using: str | None = None,
        **options: Unpack[FlowStart],
    ) -> None:
        """Checks the call now, and starts when Django's transaction commits."""
        starting.on_commit(starting.prepare(self.runtime(), self, input, options), using)


class Workflow(HandledWorkflow[I, R_co], Startable[I, R_co]):
    """A function whose steps are remembered, made by ``@tsumugi.workflow``."""

    def start(
        self, input: I | Mapping[str, Any] | None = None, **options: Unpack[NodeStart]
    ) -> Run[R_co]:
        return starting.prepare(self.runtime(), self, input, options)()

    def start_on_commit(
        self,
        input: I | Mapping[str, Any] | None = None,
        *,
        using: str | None = None,
        **options: Unpack[NodeStart],
    ) -> None:
        """Checks the call now, and starts when Django's transaction commits."""
        starting.on_commit(starting.prepare(self.runtime(), self, input, options), using)

    def handle(self, function: F) -> F:
        """Attaches the function, and registers the Celery task that runs it."""
        self.attach(function)

        def run(input: object) -> object:
            try:
                value = self.check_again(input, has_begun=has_begun())
            except InvalidInputError as error:
                raise IncompatibleInputError(str(error)) from error
            return run_to_end(function(value, context().step))

        run.__module__, run.__doc__ = function.__module__, function.__doc__
        self.owner.app.task(name=self.name, shared=False)(run)
        return function
