"""The two Django settings of this app."""

from pkgutil import resolve_name

from celery import current_app
from django.conf import settings
from django.utils.crypto import salted_hmac

from celery_tsumugi import ConfigurationError, Tsumugi


def get_tsumugi() -> Tsumugi:
    """Returns the `Tsumugi` that ``TSUMUGI_APP`` names, or else the current Celery app's."""
    name = getattr(settings, "TSUMUGI_APP", None)
    try:
        named = resolve_name(name) if isinstance(name, str) else name
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigurationError(f"TSUMUGI_APP = {name!r} cannot be imported: {error}") from error
    if name is None:
        named = current_app
    found = getattr(named, "tsumugi", named)
    if isinstance(found, Tsumugi):
        return found
    if name is not None:
        raise ConfigurationError(f"TSUMUGI_APP = {name!r} is no Tsumugi, nor a Celery app with one")
    raise ConfigurationError(
        "the current Celery app has no Tsumugi. Call Tsumugi(app) in the module that makes the "
        "app and import that in the project's __init__.py, or set TSUMUGI_APP to its dotted path."
    )


def api_tokens() -> dict[str, str]:
    """Maps the name under which a token's actions are logged to the token."""
    tokens = getattr(settings, "TSUMUGI_API_TOKENS", None) or ()
    named = tokens if isinstance(tokens, dict) else None
    tokens = tokens if named is None else list(named.values())
    # A bare string would make a token of each of its characters.
    if not isinstance(tokens, list | tuple | set | frozenset) or not all(
        isinstance(token, str) and token for token in tokens
    ):
        raise ConfigurationError(
            "TSUMUGI_API_TOKENS must be a list of non-empty strings, or a dict of them by name"
        )
    if named is not None:
        return {str(name): token for name, token in named.items()}
    # Keyed, so that the log gives no hint of the token.
    return {salted_hmac(__name__, t, algorithm="sha256").hexdigest()[:8]: t for t in tokens}
