"""`Reference`, such as ``f.input.name``: it stands for a value that only a run will have.

A reference only notes where its value comes from. Anything else that code might do with the value
would happen at import, to the reference, and so is refused.
"""

from typing import Any, Literal, NamedTuple, NoReturn, TypeGuard

from celery_tsumugi.errors import FlowDefinitionError

# Begins each reference's repr, which is how one is found in a text that was made with `!r`.
MARK = "<reference to "
CURE = "Pass it on whole, or compute with it in a callback, as in `lambda i, d: ...`"
CALL_IT = "call it in a callback, as in `lambda i, d: ...`"


class Part(NamedTuple):
    is_attribute: bool
    # An item's key may be a reference itself.
    key: Any

    def __str__(self) -> str:
        if isinstance(self.key, Reference):
            return f"[{source_of(self.key)}]"
        return f".{self.key}" if self.is_attribute else f"[{self.key!r}]"


class Source(NamedTuple):
    builder: object
    root: Literal["input", "item", "failure", "result", "values"]
    # For a result or a fan-out's values.
    node_id: str | None = None
    path: tuple[Part, ...] = ()

    def __str__(self) -> str:
        return f"{self.node_id or 'f'}.{self.root}{''.join(map(str, self.path))}"

    def up_to(self, count: int) -> "Source":
        return self._replace(path=self.path[:count])


def _refusal(use: str) -> Any:
    def refuse(self: "Reference", *_: object, **__: object) -> NoReturn:
        raise FlowDefinitionError(
            f"{source_of(self)} is a reference, which has no value until the flow runs, so it "
            f"cannot be {use}. {CURE}."
        )

    return refuse


class Reference:
    """It has no public attribute, since each such name stands for a part of its value."""

    __slots__ = ("_source",)

    def __init__(self, source: Source) -> None:
        if getattr(source.builder, "is_closed", False):
            raise FlowDefinitionError(
                f"{source} is a reference, which serves only while its own flow is declared. In a "
                "callback, write `i` for the input and `d[node]` for a result."
            )
        self._source = source

    def __getattr__(self, name: str) -> "Reference":
        if name.startswith("_"):
            raise AttributeError(f"a reference cannot stand for {name}; read it in a callback")
        return self._part(Part(True, name))

    def __getitem__(self, key: object) -> "Reference":
        return self._part(Part(False, key))

    def _part(self, part: Part) -> "Reference":
        return Reference(self._source._replace(path=(*self._source.path, part)))

    def __deepcopy__(self, memo: object) -> "Reference":
        return self

    def __repr__(self) -> str:
        return f"{MARK}{self._source}>"

    def __bool__(self) -> NoReturn:
        raise FlowDefinitionError(
            f"{self._source} is a reference, which has no value until the flow runs, so it cannot "
            "stand in `if`, `not`, `and` or `or`. Give the node when=<reference>, or a callback "
            "as in `when=lambda i, d: ...`."
        )

    def __iter__(self) -> NoReturn:
        raise FlowDefinitionError(
            f"{self._source} is a reference, which has no value until the flow runs, so no loop "
            "can go through it and it cannot be unpacked. Use f.fan_out(..., over=<reference>), "
            "or take items as in reference[0]."
        )

    __str__ = __format__ = __bytes__ = __fspath__ = _refusal("put into a text")
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refusal("compared")
    __len__ = __contains__ = __reversed__ = _refusal("measured or searched")
    __int__ = __float__ = __complex__ = __index__ = _refusal("made a number")
    __hash__ = _refusal("a key, or a member of a set")
    __call__ = _refusal("called")


_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_UNARY = "neg pos abs invert round trunc floor ceil"
for _operator in (*_BINARY.split(), *(f"r{name}" for name in _BINARY.split()), *_UNARY.split()):
    setattr(Reference, f"__{_operator}__", _refusal("used in arithmetic"))


def is_reference(value: object) -> TypeGuard[Reference]:
    """Looks at ``type(value)``, because ``isinstance`` would evaluate a lazy object."""
    return type(value) is Reference


def source_of(reference: Reference) -> Source:
    return reference._source
