"""Sets a signal's handler quickly enough to do so around each body."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

# ``signal.signal`` tries to make an enum of the old handler, which takes many times as long.
set_signal_handler: Callable[[int, Any], Any] = resolve_name("_signal:signal")
