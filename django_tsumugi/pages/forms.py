"""The forms of the actions on a run.

Numbers are typed into text inputs, because a browser posts a mistyped number input as a blank.
"""

from collections.abc import Sequence
from typing import Any

from django import forms

from celery_tsumugi import InvalidInputError, NodeShape, TsumugiError
from celery_tsumugi.plain import parse_json, plain_text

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

    def refuse(self, error: TsumugiError) -> None:
        self.add_error(None, plain_text(str(error)))


class CancelForm(ActionForm):
    grace = forms.FloatField(
        required=False,
        min_value=0,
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
    name = forms.CharField(max_length=1024)
    value = JSONField(required=False, help_text=_JSON_HELP)


class PostForm(ActionForm):
    topic = forms.CharField(max_length=1024)
    value = JSONField(required=False, help_text=_JSON_HELP)
