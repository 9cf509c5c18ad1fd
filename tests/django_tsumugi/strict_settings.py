"""The example project's settings, with a Content Security Policy that allows next to nothing."""

import os

import django

from config.settings import *  # noqa: F403
from config.settings import MIDDLEWARE, TEMPLATES

if "SHOP_STORE" in os.environ:
    CELERY_RESULT_BACKEND = os.environ["SHOP_STORE"]
    CELERY_BROKER_URL = os.environ["SHOP_BROKER"]

# The admin's own tags carry a nonce only since 6.1.
if django.VERSION >= (6, 1):
    from django.utils.csp import CSP

    MIDDLEWARE.append("django.middleware.csp.ContentSecurityPolicyMiddleware")
    TEMPLATES[0]["OPTIONS"]["context_processors"].append("django.template.context_processors.csp")
    SECURE_CSP = {
        "default-src": [CSP.NONE],
        "script-src": [CSP.NONCE],
        "style-src": [CSP.NONCE],
        "img-src": [CSP.SELF],
        "connect-src": [CSP.SELF],
    }
