"""The forms of the actions on a run.

Numbers are typed into text inputs, because a browser posts a mistyped number input as a blank.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from django import forms

from celery_tsumugi import (
    InvalidInputError,
    NodeShape,
    TsumugiError,
    UnstorableValueError,
    ValueTooLargeError,
)
from celery_tsumugi.plain import parse_json, plain_text
from django_tsumugi.web import MAX_SECONDS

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
    grace = forms.FloatField(
        required=False,
        min_value=0,
        max_value=MAX_SECONDS,
        widget=forms.TextInput,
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
    holds_text = True
    name = forms.CharField(max_length=1024, strip=False)
    value = JSONField(required=False, help_text=_JSON_HELP)


class PostForm(ActionForm):
    holds_text = True
    topic = forms.CharField(max_length=1024, strip=False)
    value = JSONField(required=False, help_text=_JSON_HELP)
