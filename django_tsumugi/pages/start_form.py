"""The form that starts a run, made from the input's JSON Schema."""

import json
from collections.abc import Mapping
from typing import Any

from django import forms
from django.utils.html import format_html
from django.utils.safestring import SafeString

from celery_tsumugi import InvalidInputError, TsumugiError
from celery_tsumugi.plain import parse_json, plain, plain_text
from django_tsumugi.pages import once
from django_tsumugi.pages.forms import ActionForm, JSONField

# The field for an input that has no properties.
_WHOLE = "input"
# The names that the page uses itself. A property's alias may be any of them.
_OWN = ("_id", "_group", "_retype", once.TOKEN, "csrfmiddlewaretoken")
_RETYPE = "Enter this again, since a secret is never sent back. For its default, open a new form."
Schema = Mapping[str, Any]

_HINTS = {
    "date": "YYYY-MM-DD",
    "date-time": "YYYY-MM-DDThh:mm:ssZ",
    "time": "hh:mm:ss",
    "duration": "ISO 8601, such as PT90S",
}


class StartForm(ActionForm):
    """Leaves validation to the flow. A blank field is left out, so that its default applies."""

    def __init__(self, data: Any, schema: Schema) -> None:
        super().__init__(data)
        definitions = schema.get("$defs", {})
        schema = resolve(schema, definitions)[0]
        # The name of each property's field.
        self._names = {
            name: f"input.{name}" if name in _OWN else name for name in schema.get("properties", ())
        }
        self._null_if_blank = set()
        for name, field_name in self._names.items():
            described, nullable = resolve(schema["properties"][name], definitions)
            required = name in schema.get("required", ())
            self.fields[field_name] = field_for(described, definitions, required and not nullable)
            if required and nullable:
                self._null_if_blank.add(name)
        if not self._names:
            self.fields[_WHOLE] = field_for(schema, definitions, required=False)
        self._takes_object = schema.get("type") == "object"
        self.has_secrets = any(map(is_secret, self.fields.values()))
        self.to_retype = self._require_typed(data.getlist("_retype")) if self.is_bound else []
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

    def input(self) -> Any:
        given = {name: value for name, value in self.cleaned_data.items() if self._has(name)}
        if not self._names:
            return given.get(_WHOLE, {} if self._takes_object else None)
        return {
            name: given.get(field_name)
            for name, field_name in self._names.items()
            if field_name in given or name in self._null_if_blank
        }

    def refuse(self, error: TsumugiError) -> None:
        if not (isinstance(error, InvalidInputError) and error.problems):
            return super().refuse(error)
        for place, message in error.problems:
            name, _, inner = place.partition(".")
            field = self._names.get(name) if self._names else _WHOLE
            inner = inner if field and self._names else place
            self.add_error(field, plain_text(f"{inner}: {message}" if inner else message))

    def _require_typed(self, earlier: list[str]) -> list[str]:
        """A refused form comes back without its secrets, and a blank would take the default.

        So a secret that was typed once is required from then on. The page posts their names back.
        """
        secrets = [name for name, field in self.fields.items() if is_secret(field)]
        typed = [name for name in secrets if name in earlier or self._has(name)]
        for name in typed:
            field = self.fields[name]
            field.required = True
            field.help_text = f"{field.help_text} {_RETYPE}".strip()
        return typed

    def _has(self, name: str) -> bool:
        return not is_blank(self.fields[name], self.data.get(name, ""))


class SecretInput(forms.PasswordInput):
    def __init__(self) -> None:
        # Or a browser may fill in the password that its user logs in with.
        super().__init__({"class": "vTextField", "autocomplete": "new-password"})


class SecretBox(forms.Textarea):
    """For JSON with a secret in it. What is typed is concealed, and never sent back."""

    def __init__(self) -> None:
        attrs = {"rows": 4, "spellcheck": "false", "autocomplete": "off"}
        super().__init__({"class": "vLargeTextField concealed", **attrs})

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> SafeString:
        box = super().render(name, None, attrs, renderer)
        return format_html('{}<label class="reveal"><input type="checkbox"> Show</label>', box)


class _TextField(forms.CharField):
    def to_python(self, value: Any) -> str | None:
        """A browser posts each line break as CR LF."""
        return super().to_python(value and value.replace("\r\n", "\n"))


class _NumberField(forms.FloatField):
    def clean(self, value: Any) -> Any:
        """As in JSON, the input's type decides whether the digits are rounded."""
        number = super().clean(value)
        try:
            return None if number is None else parse_json(value)
        except InvalidInputError:
            # A spelling that JSON lacks, such as ".5".
            return number


def resolve(schema: Schema, definitions: Schema) -> tuple[Schema, bool]:
    """Looks through a reference and through "or None", and tells whether it met the latter."""
    options = schema.get("anyOf", ())
    others = [option for option in options if option.get("type") != "null"]
    # A Decimal is "a number or a string", and only the string keeps every digit.
    if len(others) == 1 or [option.get("type") for option in others] == ["number", "string"]:
        schema = {**others[-1], **schema}
    if "$ref" in schema:
        schema = {**_target(schema["$ref"], definitions), "title": None, **schema}
    return schema, len(others) < len(options)


def field_for(schema: Schema, definitions: Schema, required: bool) -> forms.Field:
    kind, hint = schema.get("type"), _HINTS.get(schema.get("format", ""), "")
    if schema.get("default") is not None:
        hint = f"default: {_show(schema['default'])}"
    options: dict[str, Any] = {
        "required": required,
        "label": schema.get("title"),
        "help_text": schema.get("description", ""),
    }
    secret = _holds_secret(schema, definitions, set())
    choices = [True, False] if kind == "boolean" else schema.get("enum")
    if choices and not secret:
        pairs = [(json.dumps(choice), _show(choice)) for choice in choices]
        return forms.TypedChoiceField(choices=[("", hint), *pairs], coerce=json.loads, **options)
    # Numbers get a text input too, because a browser posts a mistyped number input as a blank.
    line = SecretInput() if secret else forms.TextInput({"class": "vTextField"})
    field: forms.Field
    if kind == "string" and (secret or "format" in schema):
        field = _TextField(strip=False, widget=line, **options)
    elif kind == "string":
        # A one-line input would drop the line breaks of pasted text.
        box = forms.Textarea({"class": "vTextField line", "rows": 1})
        field = _TextField(strip=False, widget=box, **options)
    elif kind in ("integer", "number"):
        field = (forms.IntegerField if kind == "integer" else _NumberField)(widget=line, **options)
    else:
        field = JSONField(widget=SecretBox if secret else None, **options)
        hint = hint or f"JSON {kind or 'value'}"
    if hint:
        field.widget.attrs["placeholder"] = hint
    return field


def is_secret(field: forms.Field) -> bool:
    return isinstance(field.widget, SecretInput | SecretBox)


def is_blank(field: forms.Field, typed: str) -> bool:
    """In text, spaces are a value."""
    return not (typed if isinstance(field, _TextField) else typed.strip())


def _holds_secret(part: Any, definitions: Schema, followed: set[str]) -> bool:
    if isinstance(part, list):
        return any(_holds_secret(each, definitions, followed) for each in part)
    if not isinstance(part, Mapping):
        return False
    inner = list(part.values())
    if isinstance(reference := part.get("$ref"), str) and reference not in followed:
        followed.add(reference)
        inner.append(_target(reference, definitions))
    return part.get("writeOnly") is True or _holds_secret(inner, definitions, followed)


def _target(reference: str, definitions: Schema) -> Schema:
    target: Schema = definitions.get(reference.rpartition("/")[2], {})
    return target


def _show(value: object) -> str:
    shown = plain(value)
    return shown if isinstance(shown, str) else json.dumps(shown)
