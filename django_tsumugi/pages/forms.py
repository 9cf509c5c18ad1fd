"""The forms of the actions. The start form is made from the input's JSON Schema."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from django import forms

from celery_tsumugi import InvalidInputError, NodeShape, TsumugiError
from celery_tsumugi.plain import plain, plain_text

Schema = Mapping[str, Any]

_WHOLE = "input"
_HINTS = {
    "date": "YYYY-MM-DD",
    "date-time": "YYYY-MM-DDThh:mm:ssZ",
    "time": "hh:mm:ss",
    "duration": "ISO 8601, such as PT90S",
}


class JSONField(forms.CharField):
    """Django's own takes ``[]`` and ``{}`` for a blank, and ``null`` too."""

    widget = forms.Textarea(attrs={"rows": 4, "class": "vLargeTextField", "spellcheck": "false"})

    def clean(self, value: Any) -> Any:
        text = super().clean(value)
        try:
            return json.loads(text) if text else None
        except (ValueError, RecursionError) as error:
            raise forms.ValidationError(f"Enter valid JSON: {error}") from None


class ActionForm(forms.Form):
    required_css_class = "required"

    def refuse(self, error: TsumugiError) -> None:
        self.add_error(None, plain_text(str(error)))


class CancelForm(ActionForm):
    grace = forms.FloatField(
        required=False,
        min_value=0,
        help_text="Seconds after which running nodes are given up. Leave it blank for the default.",
    )


class ResumeForm(ActionForm):
    def __init__(self, data: Any, nodes: Sequence[NodeShape], **options: Any) -> None:
        super().__init__(data, **options)
        self.fields["from_node"] = forms.ChoiceField(
            required=False,
            choices=[("", "Only what did not complete"), *((node.id, node.id) for node in nodes)],
            help_text="This node and all downstream of it run again, even if they completed.",
        )


class SendForm(ActionForm):
    name = forms.CharField(max_length=1024)
    value = JSONField(required=False, help_text='JSON, such as true, "text" or {"by": "ann"}.')


class StartForm(ActionForm):
    """Leaves validation to the flow. A blank field is left out, so that its default applies."""

    def __init__(self, data: Any, schema: Schema) -> None:
        super().__init__(data)
        definitions = schema.get("$defs", {})
        schema = _resolve(schema, definitions)[0]
        self._properties = list(schema.get("properties", ()))
        self._null_if_blank = set()
        for name in self._properties:
            described, nullable = _resolve(schema["properties"][name], definitions)
            required = name in schema.get("required", ())
            self.fields[name] = _field(described, required and not nullable)
            if required and nullable:
                self._null_if_blank.add(name)
        if not self._properties:
            self.fields[_WHOLE] = _field(schema, required=False)
        self._takes_object = schema.get("type") == "object"
        # No model's field begins with an underscore.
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
        if not self._properties:
            return given.get(_WHOLE, {} if self._takes_object else None)
        values = dict.fromkeys(self._null_if_blank) | given
        return {name: values[name] for name in self._properties if name in values}

    def refuse(self, error: TsumugiError) -> None:
        if not (isinstance(error, InvalidInputError) and error.problems):
            return super().refuse(error)
        for place, message in error.problems:
            name, _, inner = place.partition(".") if self._properties else (_WHOLE, "", place)
            field, inner = (name, inner) if name in self.fields else (None, place)
            self.add_error(field, plain_text(f"{inner}: {message}" if inner else message))

    def _has(self, name: str) -> bool:
        return bool(self.data.get(name, "").strip())


def _resolve(schema: Schema, definitions: Schema) -> tuple[Schema, bool]:
    """Looks through a reference and through "or None", and tells whether it met the latter."""
    options = schema.get("anyOf", ())
    others = [option for option in options if option.get("type") != "null"]
    # A Decimal is "a number or a string", and only the string keeps every digit.
    if len(others) == 1 or [option.get("type") for option in others] == ["number", "string"]:
        schema = {**others[-1], **schema}
    if "$ref" in schema:
        target = definitions.get(schema["$ref"].rpartition("/")[2], {})
        schema = {**target, "title": None, **schema}
    return schema, len(others) < len(options)


def _field(schema: Schema, required: bool) -> forms.Field:
    kind, hint = schema.get("type"), _HINTS.get(schema.get("format", ""), "")
    if schema.get("default") is not None:
        hint = f"default: {_show(schema['default'])}"
    options: dict[str, Any] = {
        "required": required,
        "label": schema.get("title"),
        "help_text": schema.get("description", ""),
    }
    if choices := [True, False] if kind == "boolean" else schema.get("enum"):
        pairs = [(json.dumps(choice), _show(choice)) for choice in choices]
        return forms.TypedChoiceField(choices=[("", hint), *pairs], coerce=json.loads, **options)
    field: forms.Field
    if kind == "string":
        widget = forms.PasswordInput if schema.get("format") == "password" else forms.TextInput
        field = forms.CharField(strip=False, widget=widget({"class": "vTextField"}), **options)
    elif kind in ("integer", "number"):
        field = (forms.IntegerField if kind == "integer" else forms.FloatField)(**options)
    else:
        field, hint = JSONField(**options), hint or f"JSON {kind or 'value'}"
    if hint:
        field.widget.attrs["placeholder"] = hint
    return field


def _show(value: object) -> str:
    shown = plain(value)
    return shown if isinstance(shown, str) else json.dumps(shown)
