"""Settings that give less protection than their operator may think. A handler logs them, and `doctor` shows them."""

import re
from collections.abc import Iterator

from turnpike_core.config.settings import Settings

_NEEDS_A_SANDBOX = re.compile(r"(sandbox|allow|allowed)_.*|max_turn_processes")
_LOOKS_SECRET = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSWORD)(_|$)", re.I)


def cautions(settings: Settings) -> Iterator[str]:
    if settings.isolation == "none":
        fields = {name: field for name, field in Settings.model_fields.items() if _NEEDS_A_SANDBOX.fullmatch(name)}
        if idle := [name for name, field in fields.items() if getattr(settings, name) != field.default]:
            yield (
                f"isolation is none, so agents are not confined, and nothing heeds {', '.join(idle)}; "
                "set `isolation: sandbox`, or take that out"
            )
        return
    if settings.allow_engine:
        yield "allow_engine lets any agent read and run every session; switch it off, unless you trust every agent"
    if shared := [mount.removesuffix(":rw") for mount in settings.sandbox_mounts if mount.endswith(":rw")]:
        yield (
            f"every session can read and change what the others write in {', '.join(shared)}; "
            "drop `:rw` in sandbox_mounts, unless they are meant to share it"
        )
    if secrets := list(filter(_LOOKS_SECRET.search, settings.sandbox_variables)):
        yield f"every agent can read {', '.join(secrets)}; take secrets out of sandbox_variables"
