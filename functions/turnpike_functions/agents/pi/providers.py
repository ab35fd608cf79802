"""pi's providers in a sandbox: the proxy gets their addresses, keys and headers, and pi is led to the proxy."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_objects, as_text
from turnpike_functions.hosts.grant import PLACEHOLDER_KEY, ModelApi
from turnpike_functions.hosts.keys import Key


class _BuiltIn(NamedTuple):
    api: str = ""
    base_url: str = ""
    variables: tuple[str, ...] = ()


_MESSAGES, _COMPLETIONS, _RESPONSES = "anthropic-messages", "openai-completions", "openai-responses"
_DIALECTS: dict[str, Literal["anthropic", "openai"]] = {
    _MESSAGES: "anthropic",
    _COMPLETIONS: "openai",
    _RESPONSES: "openai",
}
_BEARER = "ANTHROPIC_AUTH_TOKEN"
# models.json gives all of a built-in provider's models one address, so one whose models have several is not here.
_BUILT_IN = {
    "anthropic": _BuiltIn(
        _MESSAGES, "https://api.anthropic.com", (_BEARER, "ANTHROPIC_OAUTH_TOKEN", "ANTHROPIC_API_KEY")
    ),
    "openai": _BuiltIn(_RESPONSES, "https://api.openai.com/v1", ("OPENAI_API_KEY",)),
    "cerebras": _BuiltIn(_COMPLETIONS, "https://api.cerebras.ai/v1", ("CEREBRAS_API_KEY",)),
    "deepseek": _BuiltIn(_COMPLETIONS, "https://api.deepseek.com", ("DEEPSEEK_API_KEY",)),
    "groq": _BuiltIn(_COMPLETIONS, "https://api.groq.com/openai/v1", ("GROQ_API_KEY",)),
    "minimax": _BuiltIn(_MESSAGES, "https://api.minimax.io/anthropic", ("MINIMAX_API_KEY",)),
    "moonshotai": _BuiltIn(_COMPLETIONS, "https://api.moonshot.ai/v1", ("MOONSHOT_API_KEY",)),
    "together": _BuiltIn(_COMPLETIONS, "https://api.together.ai/v1", ("TOGETHER_API_KEY",)),
    "xai": _BuiltIn(_RESPONSES, "https://api.x.ai/v1", ("XAI_API_KEY",)),
    "zai": _BuiltIn(_COMPLETIONS, "https://api.z.ai/api/coding/paas/v4", ("ZAI_API_KEY",)),
}
_SUBSCRIPTION = "sk-ant-oat"  # pi speaks as a subscription's client if its key has this in it.
_REFERENCE = re.compile(r"\$(?:([$!])|\{([A-Za-z_]\w*)\}|([A-Za-z_]\w*))")


class _Unusable(Exception):
    pass


@dataclass
class Providers:
    """Making this blocks, and raises `AgentStartFailed` for a key that cannot be read."""

    models: JsonObject
    """The operator's models.json."""
    logins: JsonObject
    """Its auth.json."""
    environment: Mapping[str, str]
    apis: list[ModelApi] = field(default_factory=list)
    inside: JsonObject = field(default_factory=dict)
    """The providers of the sandbox's models.json."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each configured provider that the proxy cannot serve is missing there."""

    def __post_init__(self) -> None:
        configured = as_object(self.models.get("providers"))
        for name in dict.fromkeys((*_BUILT_IN, *configured, *self.logins)):
            served = len(self.apis)
            try:
                self._add(name, as_object(configured.get(name)), as_object(self.logins.get(name)))
            except _Unusable as why:
                self.left_out[name] = str(why)
                del self.apis[served:]

    def _add(self, name: str, provider: JsonObject, login: JsonObject) -> None:
        built_in = _BUILT_IN.get(name, _BuiltIn())
        variables = {**self.environment, **{k: as_text(v) for k, v in as_object(login.get("env")).items()}}
        if not (key := _key(name, provider, login, built_in, variables)):
            return
        if any(as_object(model).get("headers") for model in as_object(provider.get("modelOverrides")).values()):
            raise _Unusable("has headers in modelOverrides; give them to the provider, or to an entry of `models`")
        shared = {"api": built_in.api, "baseUrl": built_in.base_url} | provider

        def led_to_proxy(entry: JsonObject) -> JsonObject:
            headers = {**as_object(provider.get("headers")), **as_object(entry.get("headers"))}
            api = self._api(name, shared | entry | {"headers": headers}, key, variables)
            kept = {word: value for word, value in entry.items() if word not in ("headers", "authHeader")}
            return kept | {"baseUrl": api.inside_url}

        models = as_objects(provider.get("models"))
        # A provider may leave its API or its address to each of its models.
        inside = led_to_proxy(provider if built_in.api or not models else _with_route_of(models[0], provider))
        inside |= {"models": [*map(led_to_proxy, models)]} if models else {}
        kind = f"{_SUBSCRIPTION}-" if _SUBSCRIPTION in key.read() else ""
        self.inside[name] = inside | {"apiKey": kind + PLACEHOLDER_KEY}

    def _api(self, provider: str, route: JsonObject, key: Key, variables: Mapping[str, str]) -> ModelApi:
        if not (dialect := _DIALECTS.get(as_text(route["api"]))) or not as_text(route["baseUrl"]):
            raise _Unusable(f"needs a `baseUrl` and an `api` in models.json, which is one of {', '.join(_DIALECTS)}")
        headers = {name: _expanded(as_text(value), variables) for name, value in route["headers"].items()}
        is_bearer = dialect == "openai" or key.variable.startswith(_BEARER) or _SUBSCRIPTION in key.read()
        if route.get("authHeader") and not is_bearer:  # pi sends the key in both headers.
            headers["authorization"] = f"Bearer {key.read()}"
        header: Literal["authorization", "x-api-key"] = "authorization" if is_bearer else "x-api-key"
        described = (dialect, route["baseUrl"].rstrip("/"), key, header, headers)
        for api in self.apis:
            if api == ModelApi(api.name, *described):
                return api
        name = re.sub(r"[^a-z0-9]", "", provider.lower())[:40]
        is_taken = not name or any(api.name == name for api in self.apis)
        self.apis.append(ModelApi(f"{name}-{len(self.apis)}" if is_taken else name, *described))
        return self.apis[-1]


def _with_route_of(model: JsonObject, provider: JsonObject) -> JsonObject:
    return {word: model[word] for word in ("api", "baseUrl") if word in model} | provider


def _key(
    name: str, provider: JsonObject, login: JsonObject, known: _BuiltIn, variables: Mapping[str, str]
) -> Key | None:
    """The key that pi would use. A login to an account gives way to one, since it cannot be used."""
    stored = as_text(login.get("key")) if login.get("type") == "api_key" else ""
    if given := stored or as_text(provider.get("apiKey")):
        whole = _REFERENCE.fullmatch(given)
        named = whole and not whole[1] and Key.named(whole[2] or whole[3], variables)
        return named or Key(f"the key of pi's provider {name}", _expanded(given, variables))
    key = next(filter(None, (Key.named(variable, variables) for variable in known.variables)), None)
    if not key and (login or provider.get("oauth")):
        raise _Unusable("has a login to an account, which pi would renew inside; give it a key")
    return key


def _expanded(value: str, variables: Mapping[str, str]) -> str:
    """A key or a header, as pi resolves it."""

    def looked_up(reference: re.Match[str]) -> str:
        if found := reference[1] or variables.get(name := reference[2] or reference[3]):
            return found
        raise _Unusable(f"needs the variable {name}")

    if value.startswith("!"):
        raise _Unusable("runs a command for a key or a header; write `$NAME` there, and set NAME or NAME_FILE")
    return _REFERENCE.sub(looked_up, value)
