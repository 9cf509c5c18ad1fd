"""Authenticates a REST call by token or session, before its parameters are looked at."""

from hashlib import sha256
from hmac import compare_digest

from django.conf import settings
from django.http import HttpRequest
from ninja.errors import HttpError
from ninja.security import APIKeyCookie, HttpBearer
from ninja.utils import check_csrf

from celery_tsumugi import ConfigurationError
from django_tsumugi.conf import api_tokens
from django_tsumugi.web import Verb, may, permissions


class Token(HttpBearer):
    def authenticate(self, request: HttpRequest, token: str) -> str | None:
        """Gives the name under which the caller's actions are logged."""
        try:
            tokens = api_tokens()
        except ConfigurationError:
            # The system check tells the owner; a stranger learns nothing.
            return None
        # Digests hide the lengths, and every token is tried.
        names = [n for n, known in tokens.items() if compare_digest(_digest(token), _digest(known))]
        return f"token {names[0]}" if names else None


class Session(APIKeyCookie):
    param_name = settings.SESSION_COOKIE_NAME

    def __init__(self, verb: Verb) -> None:
        # Checked below, so that an anonymous POST gets 401 and not 403.
        super().__init__(csrf=False)
        self.verb = verb

    def authenticate(self, request: HttpRequest, key: str | None) -> bool:
        if not hasattr(request, "user") or not request.user.is_authenticated:
            return False
        if not may(request, self.verb):
            raise HttpError(
                403, f"this needs the permission {' and '.join(permissions(self.verb))}"
            )
        # The check would otherwise use up the stream of a multipart body.
        _ = request.body
        if check_csrf(request):
            raise HttpError(403, "the CSRF check failed; send the X-CSRFToken header")
        return True


def access(verb: Verb) -> list[Token | Session]:
    return [Token(), Session(verb)]


def _digest(token: str) -> bytes:
    return sha256(token.encode(errors="surrogatepass")).digest()
