import pytest


@pytest.fixture
def note(rig):
    """A step that notes its call, and then returns or raises its value."""

    def note(name, value=None):
        rig.calls.append(name)
        if isinstance(value, BaseException):
            raise value
        return value

    return note
