"""A short name for a text, the same in every process."""

from hashlib import blake2b


def digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()
