"""OpenCode's providers behind the proxy. Only the operator's configuration says where a key goes."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from turnpike_core.errors import AgentStartFailed
from turnpike_core.net.urls import without_credentials
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_list, as_object, as_text, parse_object
from turnpike_functions.agents.needs import route_name
from turnpike_functions.agents.redaction import without
from turnpike_functions.hosts.grant import PLACEHOLDER_KEY, ModelApi
from turnpike_functions.hosts.keys import Key

REFERENCE = re.compile(r"\{(env|file):([^}]+)\}")

_COMPATIBLE = "@ai-sdk/openai-compatible"
_DIALECTS: dict[str, Literal["anthropic", "openai"]] = {
    "@ai-sdk/anthropic": "anthropic",
    **dict.fromkeys(("@ai-sdk/openai", _COMPATIBLE, "@openrouter/ai-sdk-provider"), "openai"),
}
# The catalogue leaves out an address that the provider's library knows.
_USUAL_URLS = {"@ai-sdk/anthropic": "https://api.anthropic.com/v1", "@ai-sdk/openai": "https://api.openai.com/v1"}
# The catalogue that is built into OpenCode cannot be read from outside.
_WELL_KNOWN: JsonObject = {
    "anthropic": {"npm": "@ai-sdk/anthropic", "env": ["ANTHROPIC_API_KEY"]},
    "openai": {"npm": "@ai-sdk/openai", "env": ["OPENAI_API_KEY"]},
    "openrouter": {
        "npm": "@openrouter/ai-sdk-provider",
        "env": ["OPENROUTER_API_KEY"],
        "api": "https://openrouter.ai/api/v1",
    },
}
_ROUTE = ("api", "options.baseURL", "options.apiKey", "options.authToken", "options.headers", "models.*.headers")


class Providers:
    """The providers that the operator has a key for, or has configured. Making this blocks."""

    def __init__(self, config: JsonObject, catalogue: Path | None, logins: JsonObject, env: Mapping[str, str]) -> None:
        self._logins, self._environment = logins, env
        self._configured = {name: as_object(table) for name, table in as_object(config.get("provider")).items()}
        known = _catalogue(catalogue, catalogue.stat().st_mtime_ns) if catalogue else _WELL_KNOWN
        self.apis: dict[str, ModelApi] = {}
        self.problems: dict[str, str] = {}
        """Why a provider that OpenCode would have outside cannot be used in a sandbox."""
        self._addresses: dict[str, str] = {}
        for name in dict.fromkeys((*self._configured, *known, *logins)):
            enabled = config.get("enabled_providers", [name])
            if name in as_list(enabled) and name not in as_list(config.get("disabled_providers")):
                self._add(name, as_object(known.get(name)) | self._configured.get(name, {}))

    def routes(self) -> JsonObject:
        """The `provider` settings that lead to the proxy. A provider with no key keeps its own address."""
        routes = {name: {"options": {"baseURL": url}} for name, url in self._addresses.items()}
        for name, api in self.apis.items():
            routes[name] = {"options": {"baseURL": api.inside_url, "apiKey": PLACEHOLDER_KEY}}
        return routes

    def own_addresses(self) -> dict[str, str]:
        """The real address for each of the proxy's, which the plugin gives a project that has a key of its own."""
        return {api.inside_url: without_credentials(api.base_url) for api in self.apis.values()}

    def without_routes(self, config: JsonObject) -> JsonObject:
        """A provider that is disabled or cannot be served loses all options, since any may be a credential."""
        served = self.apis.keys() | self._addresses.keys()
        tables = {
            name: without(as_object(table), _ROUTE if name in served else (*_ROUTE, "options"))
            for name, table in as_object(config.get("provider")).items()
        }
        return config | {"provider": tables} if tables else config

    def _add(self, name: str, table: JsonObject) -> None:
        options, library = as_object(table.get("options")), as_text(table.get("npm")) or _COMPATIBLE
        key, is_configured = self._key(name, table), name in self._configured
        if not (key or is_configured or name in self._logins):
            return
        usual = self._environment.get(f"{library.rpartition('/')[2].upper()}_BASE_URL") or _USUAL_URLS.get(library, "")
        url = self._filled(options.get("baseURL")) or self._filled(table.get("api")) or usual
        if library not in _DIALECTS or not url or "${" in url:
            self.problems[name] = (
                f'OpenCode\'s provider "{name}" cannot be used in a sandbox, whose proxy knows only the APIs of '
                f"Anthropic and OpenAI; give it `options.baseURL`, and as its `npm` one of {', '.join(_DIALECTS)}"
            )
        elif not key and name in self._logins:
            self.problems[name] = (
                f"OpenCode's login for \"{name}\" is no API key, so it cannot be used in a sandbox; set the provider's "
                "key, or run OpenCode on a handler with `isolation: none`"
            )
        elif key or (library == _COMPATIBLE and not table.get("env")):  # A local server may need no key.
            is_anthropic = _DIALECTS[library] == "anthropic" and not options.get("authToken")
            self.apis[name] = ModelApi(
                route_name(name),
                _DIALECTS[library],
                url,
                key or Key(name, PLACEHOLDER_KEY),
                "x-api-key" if is_anthropic else "authorization",
                {header: self._filled(value) for header, value in as_object(options.get("headers")).items()},
            )
        else:
            self._addresses[name] = without_credentials(url)

    def _key(self, name: str, table: JsonObject) -> Key | None:
        """This tries the places in OpenCode's own order."""
        options, login = as_object(table.get("options")), as_object(self._logins.get(name))
        given, origin = as_text(options.get("apiKey") or options.get("authToken")), f"provider.{name}.options.apiKey"
        if reference := REFERENCE.fullmatch(given):
            kind, source = reference.groups()
            if key := Key.named(source, self._environment) if kind == "env" else Key(origin, file=Path(source)):
                return key
        elif given:
            return Key(origin, self._filled(given))
        if login.get("type") == "api":
            return Key(f'the login for "{name}" in auth.json', as_text(login.get("key")))
        keys = (Key.named(as_text(variable), self._environment) for variable in as_list(table.get("env")))
        return next(filter(None, keys), None)

    def _filled(self, value: object) -> str:
        def fill(reference: re.Match[str]) -> str:
            kind, source = reference.groups()
            key = Key.named(source, self._environment) if kind == "env" else Key(reference[0], file=Path(source))
            return key.read() if key else ""

        return REFERENCE.sub(fill, as_text(value))


@functools.lru_cache(1)
def _catalogue(file: Path, changed_ns: int) -> JsonObject:
    """The file has megabytes of models, which are of no use here."""
    if (providers := parse_object(file.read_bytes())) is None:
        raise AgentStartFailed(f"OpenCode's catalogue {file} is not a JSON object; fetch it anew")
    return {
        name: {key: value for key, value in as_object(table).items() if key in ("npm", "env", "api")}
        for name, table in providers.items()
    }
