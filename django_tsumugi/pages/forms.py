"""The forms of the actions, and the fields that several forms share.

Numbers are typed into text inputs, because a browser posts a mistyped number input as a blank.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, ClassVar

from django import forms
from django.utils import timezone
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.text import capfirst

from celery_tsumugi import (
    InvalidInputError,
    NodeNotFoundError,
    TsumugiError,
    UnstorableValueError,
    ValueTooLargeError,
)
from celery_tsumugi.plain import parse_json, plain_text
from django_tsumugi.web import MAX_SECONDS, RefusedInputError, parse_tags

_NAMES_LISTED = 10
_JSON_HELP = 'JSON, such as true, "text" or {"by": "ann"}.'


class JSONField(forms.CharField):
    """Django's own takes ``[]`` and ``{}`` for a blank, and ``null`` too, and it rounds numbers."""

    widget = forms.Textarea(attrs={"rows": 4, "class": "vLargeTextField", "spellcheck": "false"})

    def clean(self, value: Any) -> Any:
        text = super().clean(value)
        try:
            return parse_json(text) if text else None
        except InvalidInputError as error:
            raise forms.ValidationError(f"Enter valid JSON: {error}") from None


class TagsField(forms.CharField):
    """A line for each tag."""

    def clean(self, value: Any) -> dict[str, str]:
        try:
            return parse_tags(filter(None, super().clean(value).replace("\r\n", "\n").split("\n")))
        except InvalidInputError as error:
            raise forms.ValidationError(f"{capfirst(str(error))}.") from None


class MomentField(forms.CharField):
    """In the current zone unless it has an offset. Django's own has no zone without USE_TZ."""

    widget = forms.TextInput({"placeholder": "YYYY-MM-DD hh:mm", "size": 17})

    def clean(self, value: Any) -> datetime | None:
        if not (text := super().clean(value)):
            return None
        try:
            moment = datetime.fromisoformat(text)
            return (moment if moment.tzinfo else timezone.make_aware(moment)).astimezone(UTC)
        except (ValueError, OverflowError):
            raise forms.ValidationError(
                "Enter a date, or a time such as 2026-03-01 09:30."
            ) from None


class ActionForm(forms.Form):
    required_css_class = "required"
    # Whether it holds typed text that is worth bringing back, if the run has changed meanwhile.
    holds_text = False

    def rows(self) -> Iterator[tuple[forms.BoundField, forms.BoundField | None]]:
        """Each field, with the one that stands beside it."""
        return ((field, None) for field in self)

    def refuse(self, error: TsumugiError) -> None:
        is_of_value = isinstance(error, ValueTooLargeError | UnstorableValueError)
        field = "value" if is_of_value and "value" in self.fields else None
        self.add_error(field, plain_text(str(error)))


class CancelForm(ActionForm):
    """Its fields are the options of a cancel, under their own names."""

    grace = forms.FloatField(
        required=False,
        min_value=0,
        max_value=MAX_SECONDS,
        widget=forms.TextInput,
        help_text="Seconds after which running nodes are given up. Leave it blank for the default.",
    )
    terminate = forms.BooleanField(
        required=False, help_text="Kill the running tasks now, where the worker's pool can."
    )

    def clean_terminate(self) -> bool:
        terminate: bool = self.cleaned_data["terminate"]
        if terminate and self.cleaned_data.get("grace") is not None:
            raise forms.ValidationError("This leaves running tasks no time, so clear the grace.")
        return terminate


class CompleteForm(ActionForm):
    holds_text = True
    value = JSONField(
        label="Its result",
        required=False,
        help_text=f"{_JSON_HELP} It must fit the task's type. Blank is null.",
    )
    others = JSONField(
        label="Other nodes that did happen",
        required=False,
        help_text='Their results by their ids, such as {"each:7": "done"}. They do not run again '
        "either, though they are listed below.",
    )

    def __init__(self, data: Any, path: str) -> None:
        super().__init__(data)
        self.path = path

    def clean_others(self) -> dict[str, Any]:
        others = self.cleaned_data["others"]
        if not isinstance(others, dict | None):
            raise forms.ValidationError("Enter a JSON object of results by node id.")
        if self.path in (others or {}):
            raise forms.ValidationError(f"Give the result of {self.path} in the field above.")
        return others or {}

    def results(self) -> dict[str, Any]:
        return {self.path: self.cleaned_data["value"], **self.cleaned_data["others"]}

    def refuse(self, error: TsumugiError) -> None:
        if isinstance(error, RefusedInputError):
            node = error.root.removeprefix("complete.")
            field, above = ("value", ()) if node == self.path else ("others", (node,))
            for path, message in error.places:
                place = ".".join((*above, *path))
                self.add_error(field, plain_text(f"{place}: {message}" if place else message))
        elif self.cleaned_data["others"]:
            # The message names the node, which may be in either field.
            field_of_error = "others" if isinstance(error, NodeNotFoundError) else None
            self.add_error(field_of_error, plain_text(str(error)))
        else:
            super().refuse(error)


class BackfillForm(ActionForm):
    start = MomentField(label="From")
    end = MomentField(label="Up to and including")

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        for field in self.fields.values():
            field.help_text = f"In {timezone.get_current_timezone_name()}."

    def clean(self) -> None:
        start, end = map(self.cleaned_data.get, ("start", "end"))
        if start and end and end < start:
            self.add_error("end", "This lies before the start.")


class _Suggesting(forms.TextInput):
    def __init__(self, names: Sequence[str]) -> None:
        super().__init__({"list": "awaited", "autocomplete": "off", "class": "vTextField"})
        self.names = names

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> SafeString:
        options = format_html_join("", '<option value="{}">', ((each,) for each in self.names))
        line = super().render(name, value, attrs, renderer)
        return format_html('{}<datalist id="awaited">{}</datalist>', line, options)


class _AddressedForm(ActionForm):
    """Offers the names that the run waits for. Another is probably a slip, so it needs a tick."""

    holds_text = True
    address: ClassVar[str]

    def __init__(
        self, data: Any, now: Sequence[str], later: Sequence[str] = (), chosen: str | None = None
    ) -> None:
        super().__init__(data)
        self._known = [*now, *later]
        said = [f"It waits for {_listed(now)}." if now else "It waits for none at present."]
        said += [f"Later it will wait for {_listed(later)}."] * bool(later)
        self.fields[self.address] = forms.CharField(
            max_length=1024,
            strip=False,
            initial=chosen or (now[0] if len(now) == 1 else None),
            widget=_Suggesting(self._known),
            help_text=" ".join(said),
        )
        self.fields["value"] = JSONField(required=False, help_text=_JSON_HELP)
        if self.is_bound and self._is_unexpected():
            self.fields["anyway"] = forms.BooleanField(required=False, label="Send it anyway")

    def clean(self) -> None:
        if self._is_unexpected() and not self.cleaned_data.get("anyway"):
            why = "The run does not wait for this. Correct it, or tick “Send it anyway”."
            self.add_error(self.address, why)

    def _is_unexpected(self) -> bool:
        return bool(self._known) and self.data.get(self.address, "") not in ("", *self._known)


class SendForm(_AddressedForm):
    address = "name"


class PostForm(_AddressedForm):
    address = "topic"


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(f"“{plain_text(name)}”" for name in names[:_NAMES_LISTED])
    return shown + " and others" * (len(names) > _NAMES_LISTED)
