"""Seeds, derived from what is being drawn. The derivation is part of the checkpoint format."""

import hashlib


def derive_bytes(size: int, seed: int, purpose: str, *position: int) -> bytes:
    # Hashed, not added: with `seed + epoch`, neighbouring seeds would share their shuffles.
    key = "/".join(map(str, (seed, purpose, *position)))
    return hashlib.shake_128(key.encode()).digest(size)


def derive_seed(seed: int, purpose: str, *position: int) -> int:
    """A 64-bit seed."""
    return int.from_bytes(derive_bytes(8, seed, purpose, *position), "little")


def fingerprint(*parts: bytes) -> str:
    """A short name for data that is too long to compare or save whole."""
    return hashlib.blake2b(b"/".join(parts), digest_size=8).hexdigest()
