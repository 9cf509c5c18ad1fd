"""The list of runs. Its search and filters are one form, whose values are all in the address."""

from typing import Any

from django import forms
from django.http import HttpRequest, QueryDict
from django.utils import timezone

from celery_tsumugi import InvalidInputError, RunFilters, RunPage, RunState
from django_tsumugi.conf import get_tsumugi
from django_tsumugi.pages.base import Page
from django_tsumugi.pages.forms import MomentField, TagsField

RUNS = 50
_LONG_SCAN = 200
# What the list offers beside the states.
_CONDITIONS: dict[str, tuple[str, RunFilters]] = {
    "active": ("At work", {"waiting": False}),
    "waiting": ("Waiting", {"waiting": True}),
    "stalled": ("With a stalled node", {"stalled": True}),
}
_LESS_USED = "tag", "group", "error", "since", "until"


class _TagInputs(forms.TextInput):
    """One input for each tag in the address, and a blank one."""

    def value_from_datadict(self, data: Any, files: Any, name: str) -> str:
        return "\n".join(filter(None, data.getlist(name)))

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> Any:
        render = super().render
        html = render(name, "", attrs, renderer)
        for tag in reversed(value.split("\n") if value else ()):
            html = render(name, tag, {"aria-label": "Chosen tag"}, renderer) + html
        return html


class FilterForm(forms.Form):
    q = forms.CharField(
        label="Search",
        max_length=1024,
        widget=forms.TextInput({"placeholder": "A tag's value, a task id, or part of a run's id"}),
    )
    flow = forms.CharField(max_length=1024, widget=forms.Select)
    state = forms.ChoiceField(
        choices=[
            ("", "All"),
            *((state.value, state.value) for state in RunState),
            *((name, label) for name, (label, _) in _CONDITIONS.items()),
        ]
    )
    tag = TagsField(widget=_TagInputs({"placeholder": "name=value", "size": 14}))
    group = forms.CharField(max_length=1024, strip=False, widget=forms.TextInput({"size": 10}))
    error = forms.CharField(
        label="Error type", max_length=1024, widget=forms.TextInput({"size": 14})
    )
    since = MomentField(label="Created since")
    until = MomentField(label="Created before")

    def __init__(self, data: QueryDict) -> None:
        super().__init__(data, label_suffix="")
        for field in self.fields.values():
            field.required = False

    def filters(self) -> RunFilters:
        if not self.is_valid():
            said = (f"{self[name].label}: {errors[0]}" for name, errors in self.errors.items())
            raise InvalidInputError(" ".join(said))
        given = {name: value or None for name, value in self.cleaned_data.items()}
        state = given["state"]
        return {
            "search": given["q"],
            "flow": given["flow"],
            "tags": given["tag"],
            "group": given["group"],
            "error_type": given["error"],
            "since": given["since"],
            "until": given["until"],
            **(_CONDITIONS[state][1] if state in _CONDITIONS else {"state": state}),
        }

    def described(self) -> list[tuple[str, str]]:
        """The filters that are set, as they were typed."""
        zone = f" ({timezone.get_current_timezone_name()})"
        return [
            (str(field.label), field.data + zone * isinstance(field.field, MomentField))
            for field in self
            # Mere spaces filter nothing.
            if self.is_valid() and self.cleaned_data[field.name]
        ]

    def less_used(self) -> list[forms.BoundField]:
        return [self[name] for name in _LESS_USED]

    def uses_more(self) -> bool:
        return any(field.data for field in self.less_used())


def run_list(request: HttpRequest) -> Page:
    tsumugi, form, page = get_tsumugi(), FilterForm(request.GET), RunPage([], None)
    if form.is_valid():
        before = request.GET.get("before") or None
        page = tsumugi.page_of_runs(**form.filters(), before=before, limit=RUNS, detail="none")
    # A canvas is listed under a name that no flow has.
    names = {*tsumugi.flows, *(run.flow for run in page.runs), request.GET.get("flow", "")} - {""}
    form.fields["flow"].widget.choices = [("", "All"), *((name, name) for name in sorted(names))]
    return Page(
        "runs",
        "Runs",
        code=422 if form.errors else 200,
        form=form,
        page=page,
        zone=timezone.get_current_timezone_name(),
        updates_every=0 if form.errors else 15 if page.scanned > _LONG_SCAN else 2,
    )
