"""The certificates that NATS and Redis share."""

import ssl

from turnpike_core.config.settings import Settings
from turnpike_core.errors import ConfigError


def tls_context(settings: Settings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.tls_ca)
        if settings.tls_cert:
            context.load_cert_chain(settings.tls_cert, settings.tls_key)
    except OSError as error:
        raise ConfigError(f"cannot read tls_ca, tls_cert or tls_key: {error}") from None
    return context
