"""Makes a form's field from the JSON Schema of one value."""

import json
from collections.abc import Mapping
from typing import Any

from django import forms
from django.utils.html import format_html
from django.utils.safestring import SafeString

from celery_tsumugi import InvalidInputError
from celery_tsumugi.plain import parse_json, plain
from django_tsumugi.pages.forms import JSONField

Schema = Mapping[str, Any]

_HINTS = {
    "date": "YYYY-MM-DD",
    "date-time": "YYYY-MM-DDThh:mm:ssZ",
    "time": "hh:mm:ss",
    "duration": "ISO 8601, such as PT90S",
}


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
    secret = holds_secret(schema, definitions)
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


def blanks_of(
    schema: Schema, field: forms.Field, *, required: bool, nullable: bool
) -> list[tuple[str, str]]:
    """What a blank field may stand for, with labels. The first holds unless one is chosen."""
    default = schema.get("default", NotImplemented)
    blanks = [("", "not given" if required else "the default")]
    if required and nullable:
        blanks = [("null", "null")]
    # A JSON box takes the word.
    elif nullable and default is not None and not isinstance(field, JSONField):
        blanks.append(("null", "null"))
    is_text = isinstance(field, _TextField) and schema.get("format") in (None, "password")
    if is_text and default != "" and not schema.get("minLength"):
        blanks.append(("empty", "empty text"))
    return blanks


def holds_secret(schema: Schema, definitions: Schema) -> bool:
    return _holds_secret(schema, definitions, set())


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
