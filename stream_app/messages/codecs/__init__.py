"""Message formats. The format `NAME` of `settings.FORMATS` is the module `NAME_codec`, with its class in `CODEC`."""

from functools import cache
from importlib import import_module

from stream_app.config.settings import SchemaRegistryConfig, Settings
from stream_app.messages.codecs.base import Codec, Decoder, Encoder, MessageKind, SchemaUnavailableError

__all__ = ["Codec", "Decoder", "Encoder", "MessageKind", "SchemaUnavailableError", "get_codec"]


def get_codec(source: Settings | str | Codec = "json") -> Codec:
    """Return the codec of the topics in the settings `source`, or of the format named `source` with no registry.

    A process has one codec for each format and registry, so that its users share the cached schemas.
    """
    if isinstance(source, Codec):
        return source
    if isinstance(source, str):
        return _create_codec(source, None)
    return _create_codec(source.format, source.schema_registry_config)


@cache
def _create_codec(format_name: str, registry_config: SchemaRegistryConfig | None) -> Codec:
    codec: Codec = import_module(f"{__name__}.{format_name}_codec").CODEC(registry_config)
    return codec
