"""Optional dependencies, which are installed as extras of the package."""

from importlib.util import find_spec

from stream_app.errors import JugglerError


class MissingExtraError(JugglerError):
    """A feature needs an extra that is not installed. The message has the install command."""


def require_extra(extra: str, module_name: str, purpose: str) -> None:
    """Raise MissingExtraError unless the module `module_name`, of `extra`, is installed. Does not import it."""
    if find_spec(module_name.partition(".")[0]) is None or find_spec(module_name) is None:
        raise MissingExtraError(
            f"{purpose} needs {module_name}, which is in the extra `{extra}`. "
            f"Install it with `pip install '.[{extra}]'` in Juggler's checkout, or "
            f"`pip install 'juggler[{extra}] @ SOURCE'` with the wheel or URL that you installed from."
        )
