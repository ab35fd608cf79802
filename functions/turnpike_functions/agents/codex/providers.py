"""Codex's model providers behind the proxy. Only the operator's settings say where a key goes."""

import re
from collections.abc import Mapping
from pathlib import Path

from turnpike_core.errors import AgentStartFailed
from turnpike_core.net.urls import without_credentials
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_text, parse_object
from turnpike_functions.agents.needs import route_name
from turnpike_functions.agents.settings_files import read_if_present
from turnpike_functions.agents.tables import merged
from turnpike_functions.hosts.grant import PLACEHOLDER_KEY, ModelApi
from turnpike_functions.hosts.keys import Key

BUILT_IN = "openai"

_OPENAI_URL = "https://api.openai.com/v1"
_OPENAI_HEADERS = {"OpenAI-Organization": "OPENAI_ORGANIZATION", "OpenAI-Project": "OPENAI_PROJECT"}
_KEYS = ("env_key", "experimental_bearer_token", "auth", "aws")
_HEADERS = ("http_headers", "env_http_headers")
_KEY_HEADER = re.compile(r"authorization|(x-)?api-key", re.IGNORECASE)
_ROUTE = ("base_url", "requires_openai_auth", *_KEYS, *_HEADERS)
_USE_A_KEY = "set CODEX_API_KEY or CODEX_API_KEY_FILE, or run Codex on a handler with `isolation: none`"


class Providers:
    """The providers that the operator has configured. Making this blocks."""

    def __init__(self, settings: JsonObject, home: Path, variables: Mapping[str, str]) -> None:
        self._settings, self._home, self._variables = settings, home, variables
        self._chosen = as_text(settings.get("model_provider")) or BUILT_IN
        self._tables = {name: as_object(table) for name, table in as_object(settings.get("model_providers")).items()}
        built_in = {"base_url": settings.get("openai_base_url"), "env_http_headers": _OPENAI_HEADERS}
        self.apis: dict[str, ModelApi] = {}
        self._problems: dict[str, str] = {}
        for name, table in (self._tables | {BUILT_IN: built_in | {"requires_openai_auth": True}}).items():
            try:
                self.apis[name] = self._api(name, table)
            except AgentStartFailed as problem:
                self._problems[name] = str(problem)
        # OPENAI_API_KEY often holds another provider's key, which must not go to OpenAI.
        others = [api.key for name, api in self.apis.items() if self._tables.get(name, {}).get("env_key")]
        if self._chosen != BUILT_IN and BUILT_IN in self.apis and self.apis[BUILT_IN].key in others:
            del self.apis[BUILT_IN]

    def check(self, *, require_login: bool) -> None:
        """Raises `AgentStartFailed` if a turn that brings nothing of its own could not ask its model."""
        if api := self.apis.get(self._chosen):
            api.key.read()
        elif require_login:
            unknown = f'Codex\'s model provider "{self._chosen}" cannot be reached from a sandbox; name one that '
            unknown += "model_providers gives a base_url"
            raise AgentStartFailed(self._problems.get(self._chosen, unknown))

    def for_the_file(self) -> JsonObject:
        """The settings that lead a sandbox's Codex to the proxy. A provider with no key keeps its own address."""
        tables: JsonObject = {}
        for name, table in self._tables.items():
            tables[name] = {key: value for key, value in table.items() if key not in _ROUTE}
            api = self.apis.get(name)  # A placeholder here would displace a key in a request's own headers.
            tables[name]["base_url"] = api.inside_url if api else without_credentials(_url_of(table))
        api = self.apis.get(BUILT_IN)
        url = api.inside_url if api else without_credentials(as_text(self._settings.get("openai_base_url")))
        return {"model_providers": tables} | ({"openai_base_url": url} if url else {})

    def for_a_turn(self, settings: JsonObject, requested: JsonObject) -> JsonObject:
        """A turn's settings without the operator's addresses and keys, which the file has in their harmless form.

        A provider that the request gives a key is taken off the proxy's route, where the handler's would replace it.
        """
        settings, own = merged(settings), as_object(requested.get("model_providers"))
        if "openai_base_url" not in requested:
            settings.pop("openai_base_url", None)
        for name, table in as_object(settings.get("model_providers")).items():
            if isinstance(table, dict):
                given = as_object(own.get(name))
                for key in _ROUTE:
                    table.pop(key, None)
                if name in self.apis and _has_key(given):
                    table["base_url"] = without_credentials(self.apis[name].base_url)
                table |= {key: given[key] for key in _ROUTE if key in given}
        return settings

    def _api(self, name: str, table: JsonObject) -> ModelApi:
        headers = {header: as_text(value) for header, value in as_object(table.get("http_headers")).items()}
        for header, variable in as_object(table.get("env_http_headers")).items():
            if source := Key.named(as_text(variable), self._variables):
                headers[header] = source.read()
        key = self._key(name, table) or _bearer(name, headers)
        return ModelApi(route_name(name), "openai", _url_of(table), key, "authorization", headers)

    def _key(self, name: str, table: JsonObject) -> Key | None:
        """This tries the places in Codex's own order. None for a provider that takes no key."""
        if variable := as_text(table.get("env_key")):
            if not (key := Key.named(variable, self._variables)):
                raise AgentStartFailed(
                    f'Codex\'s model provider "{name}" has no key; set {variable} or {variable}_FILE'
                )
            return key
        if token := as_text(table.get("experimental_bearer_token")):
            return Key(f"model_providers.{name}.experimental_bearer_token", token)
        if "auth" in table or "aws" in table or not (table.get("base_url") or table.get("requires_openai_auth")):
            raise AgentStartFailed(
                f'Codex\'s model provider "{name}" cannot be used in a sandbox, whose proxy runs no `auth` command and '
                "signs nothing for AWS; give it a base_url and an env_key, and keep the key in the file that "
                "<env_key>_FILE names"
            )
        return self._openai_key() if table.get("requires_openai_auth") else None

    def _openai_key(self) -> Key:
        if self._settings.get("forced_login_method") == "chatgpt":
            raise AgentStartFailed(f'a sandbox cannot have forced_login_method = "chatgpt"; remove it and {_USE_A_KEY}')
        if key := Key.named("CODEX_API_KEY", self._variables):
            return key
        if self._variables.get("CODEX_ACCESS_TOKEN", "").strip():
            raise AgentStartFailed(f"CODEX_ACCESS_TOKEN cannot be used in a sandbox; {_USE_A_KEY}")
        if (store := self._settings.get("cli_auth_credentials_store")) in ("keyring", "auto"):
            raise AgentStartFailed(f'a sandbox cannot use cli_auth_credentials_store = "{store}"; {_USE_A_KEY}')
        if key := _stored_key(self._home / "auth.json") or Key.named("OPENAI_API_KEY", self._variables):
            return key
        raise AgentStartFailed(
            "Codex has no key for the proxy to add; set CODEX_API_KEY or CODEX_API_KEY_FILE "
            "(or switch require_login off, if requests bring their own keys)"
        )


def _stored_key(file: Path) -> Key | None:
    stored = parse_object(read_if_present(file, "Codex") or b"{}") or {}
    key, mode = as_text(stored.get("OPENAI_API_KEY")), as_text(stored.get("auth_mode")).lower()
    if key and mode in ("", "apikey"):
        return Key(f"OPENAI_API_KEY in {file}", key)
    if mode or stored.get("tokens"):
        raise AgentStartFailed(f"the ChatGPT login in {file} cannot be used in a sandbox; {_USE_A_KEY}")
    return None


def _bearer(name: str, headers: dict[str, str]) -> Key:
    """The token of a provider that has only headers. One that needs none, such as Ollama, gets the placeholder."""
    given = [headers.pop(header) for header in list(headers) if header.lower() == "authorization"]
    return Key(f"the headers of {name}", given[-1].removeprefix("Bearer ") if given else PLACEHOLDER_KEY)


def _url_of(table: JsonObject) -> str:
    return as_text(table.get("base_url")) or _OPENAI_URL


def _has_key(table: JsonObject) -> bool:
    headers = (header for key in _HEADERS for header in as_object(table.get(key)))
    return any(key in table for key in _KEYS) or any(map(_KEY_HEADER.fullmatch, headers))
