"""The forms that take a run's input, to start it or to correct it. They follow its JSON Schema."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from django import forms
from django.http import HttpRequest
from pydantic import BaseModel, RootModel

from celery_tsumugi import Flow, RunAlreadyExistsError, TsumugiError, Workflow
from celery_tsumugi.plain import MASK, plain_text
from django_tsumugi.pages import input_fields
from django_tsumugi.pages.forms import ActionForm, JSONField, TagsField
from django_tsumugi.pages.input_fields import Schema, SecretBox, is_blank, is_secret
from django_tsumugi.problems import aliases_of
from django_tsumugi.web import RefusedInputError

# The field for an input that has no properties, or is typed as JSON.
_WHOLE = "input"
_RETYPE = "Enter this again, since a secret is never sent back. To leave it blank, open a new form."
_BLANKS = {"null": None, "empty": ""}


class _InputForm(ActionForm):
    """Leaves validation to the flow. A blank field is left out, so that its default applies.

    Where a blank could also mean null or empty text, a list beside the field says which.
    ``as_json`` gives one box for the whole input, for whatever the fields cannot express.
    """

    def __init__(self, data: Any, schema: Schema, *, as_json: bool = False) -> None:
        super().__init__(data)
        self._definitions = schema.get("$defs", {})
        resolved = input_fields.resolve(schema, self._definitions)[0]
        properties = {} if as_json else resolved.get("properties", {})
        # The name of each property's field, and what each field stands for if it is blank.
        self._names = {name: _field_name(name) for name in properties}
        self._blanks: dict[str, str] = {}
        self._deliberate: dict[str, list[str]] = {_WHOLE: []}
        for name, described in properties.items():
            self._add(self._names[name], described, name in resolved.get("required", ()))
        if as_json:
            widget = SecretBox if input_fields.holds_secret(schema, self._definitions) else None
            self.fields[_WHOLE] = JSONField(widget=widget, help_text="The whole input, as JSON.")
        elif not properties:
            self._add(_WHOLE, schema, required=False)
        self._takes_object = resolved.get("type") == "object"
        self.has_secrets = any(map(is_secret, self.fields.values()))
        self.to_retype = self._require_typed(data.getlist("_retype")) if self.is_bound else []

    def rows(self) -> Iterator[tuple[forms.BoundField, forms.BoundField | None]]:
        for field in self:
            blank = _blank_name(field.name)
            if not field.name.startswith(_blank_name("")):
                yield field, self[blank] if blank in self.fields else None

    def input(self) -> Any:
        given = {name: _BLANKS[blank] for name, blank in self._blanks.items() if blank}
        given |= {name: value for name, value in self.cleaned_data.items() if self._has(name)}
        if not self._names:
            return given.get(_WHOLE, {} if self._takes_object else None)
        return {name: given[field] for name, field in self._names.items() if field in given}

    def refuse(self, error: TsumugiError) -> None:
        if not isinstance(error, RefusedInputError):
            return super().refuse(error)
        for path, message in error.places:
            field = self._names.get(path[0]) if path else None
            inner = ".".join(path[1:] if field else path)
            text = plain_text(f"{inner}: {message}" if inner else message)
            self.add_error(field if self._names else _WHOLE, text)

    def _add(self, name: str, schema: Schema, required: bool, unless_chosen: str = "") -> None:
        schema, nullable = input_fields.resolve(schema, self._definitions)
        field = self.fields[name] = input_fields.field_for(schema, self._definitions, False)
        blanks = input_fields.blanks_of(schema, field, required=required, nullable=nullable)
        blanks[0] = blanks[0][0], unless_chosen or blanks[0][1]
        chosen = self.data.get(_blank_name(name))
        self._blanks[name] = chosen if chosen and chosen in dict(blanks) else blanks[0][0]
        self._deliberate[name] = [blank for blank, _ in blanks[1:]]
        field.required = required and not self._blanks[name]
        if blanks[1:]:
            choices = [(blank, f"If blank: {label}") for blank, label in blanks]
            attrs = {"class": "blank", "aria-label": "What a blank stands for"}
            self.fields[_blank_name(name)] = forms.ChoiceField(
                choices=choices, required=False, widget=forms.Select(attrs)
            )

    def _require_typed(self, earlier: list[str]) -> list[str]:
        """A refused form comes back without its secrets, and a blank would take the default.

        So a secret that was typed once is required from then on. The page posts their names back.
        """
        secrets = [name for name, field in self.fields.items() if is_secret(field)]
        typed = [name for name in secrets if name in earlier or self._has(name)]
        for name in typed:
            field = self.fields[name]
            field.required = self.data.get(_blank_name(name)) not in self._deliberate[name]
            field.help_text = f"{field.help_text} {_RETYPE}".strip()
        return typed

    def _has(self, name: str) -> bool:
        return not is_blank(self.fields[name], self.data.get(name, ""))


class StartForm(_InputForm):
    def __init__(self, data: Any, schema: Schema, *, as_json: bool) -> None:
        super().__init__(data, schema, as_json=as_json)
        self.fields["_id"] = forms.RegexField(
            r"\A[A-Za-z0-9_-]{1,128}\Z",
            label="Run id",
            required=False,
            help_text="Random if blank.",
            error_messages={"invalid": "Use up to 128 letters, digits, '-' and '_'."},
        )
        self.fields["_group"] = forms.CharField(
            label="Run group",
            required=False,
            max_length=1024,
            help_text="Runs of one flow and group take turns.",
        )
        self.fields["_tags"] = TagsField(
            label="Run tags",
            required=False,
            widget=forms.Textarea({"class": "vTextField line", "rows": 1}),
            help_text="A line such as order=1041 for each, beside those that the flow gives.",
        )

    def refuse(self, error: TsumugiError) -> None:
        if isinstance(error, RunAlreadyExistsError):
            return self.add_error("_id", plain_text(str(error)))
        return super().refuse(error)


class CorrectionForm(_InputForm):
    """A blank field keeps its present value, so one need not know a secret to mend the rest."""

    holds_text = True

    def __init__(
        self, data: Any, flow: Flow[Any, Any] | Workflow[Any, Any], current: Any, *, as_json: bool
    ) -> None:
        self._current = _by_alias(current, flow.input_type)
        super().__init__(data, flow.input_schema(), as_json=as_json or not self._current)

    def input(self) -> Any:
        return self._current | super().input() if self._names else super().input()

    def clean(self) -> None:
        for name in [name for name in self.cleaned_data if MASK in self.data.get(name, "")]:
            self.add_error(name, "This holds the mask of a secret. Type the secret itself.")
        if self._names and not self.errors and not super().input():
            self.add_error(None, "Every field is blank, so the input would stay as it is.")

    def _add(self, name: str, schema: Schema, required: bool, unless_chosen: str = "") -> None:
        without_default = {key: part for key, part in schema.items() if key != "default"}
        super()._add(name, without_default, required=False, unless_chosen="unchanged")
        field = self.fields[name]
        field.widget.attrs["placeholder"] = "unchanged"
        if isinstance(field, forms.ChoiceField):
            field.choices = [("", "unchanged"), *list(field.choices)[1:]]  # type: ignore[arg-type]


def other_way(request: HttpRequest) -> tuple[bool, tuple[str, str]]:
    """Whether the input is typed as JSON, and the text and address of a link to the other way."""
    query = request.GET.copy()
    if as_json := query.pop("as", None) == ["json"]:
        return as_json, ("Use a form", f"{request.path}?{query.urlencode()}")
    query["as"] = "json"
    return as_json, ("Type the input as JSON", f"?{query.urlencode()}")


def _by_alias(value: Any, hint: Any) -> dict[str, Any]:
    """Empty for a value that has no fields."""
    if dataclasses.is_dataclass(value):
        value = {
            each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init
        }
    if not isinstance(value, Mapping | BaseModel) or isinstance(value, RootModel):
        return {}
    aliases = aliases_of(hint)
    return {aliases.get(name, name): item for name, item in dict(value).items()}


def _field_name(name: str) -> str:
    """The page's own names begin with "_", and a property's alias may be any of them."""
    is_taken = name in ("", "csrfmiddlewaretoken") or name.startswith(("_", "input."))
    return f"input.{name}" if is_taken else name


def _blank_name(field_name: str) -> str:
    return f"_blank.{field_name}"
