"""These pure functions sign a webhook as the Standard Webhooks specification describes."""

import base64
import hmac


def signing_key(secret: str) -> bytes:
    """Decode a webhook secret, or raise ValueError."""
    encoded = secret.strip().removeprefix("whsec_").rstrip("=")
    try:
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        key = b""
    if not key:
        raise ValueError("expected whsec_ and then base64, as from `openssl rand -base64 32`")
    return key


def webhook_headers(name: str, body: bytes, secret: str | None, now: float) -> dict[str, str]:
    headers = {"webhook-id": name, "webhook-timestamp": str(int(now))}
    if secret is not None:
        signed = f"{name}.{int(now)}.".encode() + body
        signature = base64.b64encode(hmac.digest(signing_key(secret), signed, "sha256"))
        headers["webhook-signature"] = f"v1,{signature.decode()}"
    return headers
