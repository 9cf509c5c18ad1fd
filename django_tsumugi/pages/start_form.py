"""The form that starts a run, made from the input's JSON Schema."""

from typing import Any

from django import forms

from celery_tsumugi import InvalidInputError, TsumugiError
from celery_tsumugi.plain import plain_text
from django_tsumugi.pages import once
from django_tsumugi.pages.forms import ActionForm
from django_tsumugi.pages.input_fields import Schema, field_for, is_blank, is_secret, resolve

# The field for an input that has no properties.
_WHOLE = "input"
# The names that the page uses itself. A property's alias may be any of them.
_OWN = ("_id", "_group", "_retype", once.TOKEN, "csrfmiddlewaretoken")
_RETYPE = "Enter this again, since a secret is never sent back. For its default, open a new form."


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
