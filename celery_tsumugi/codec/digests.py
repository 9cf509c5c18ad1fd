"""Hashes a text to a short name that is the same in every process and release."""

from hashlib import blake2b


def digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()
