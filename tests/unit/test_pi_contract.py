"""pi's requests, records and session files, without a process."""

from pathlib import Path

import pytest

from tests.harness.replay import recorded, resolved
from turnpike_core.agents.pi.contract import CONTRACT, PiConfig, PiRequest
from turnpike_core.contract.live import LiveSettings
from turnpike_core.errors import InvalidRequest
from turnpike_core.values import jsonio
from turnpike_functions.agents.pi import history, install
from turnpike_functions.agents.pi.home import Home
from turnpike_functions.agents.pi.setup import Setup


@pytest.mark.parametrize(
    "fields",
    [{"thinking_level": "max"}, {"tools": "read"}, *({"tools": [name]} for name in ("read,bash", "", "a\0", "a\n"))],
)
def test_a_bad_field_is_refused_by_name(fields):
    with pytest.raises(InvalidRequest, match=next(iter(fields))):
        PiRequest.parse(fields)


def test_a_request_replaces_the_configured_tools_even_with_none():
    config = {"defaults": {"tools": ["read", "ls"], "thinking_level": "off"}}
    assert Setup.of(resolved({}, config)).arguments == ["--thinking", "off", "--tools", "read,ls"]
    assert Setup.of(resolved({"tools": [], "thinking_level": "high"}, config)).arguments == ["--thinking", "high"]


def test_under_the_gate_only_a_route_may_set_a_workspace_up():
    workspace = {"repo": "https://example.com/a.git", "setup": "make"}
    request, route = PiRequest.parse({"workspace": workspace}), {"cwd_prefix": "/a", "workspace": workspace}
    for live in ({"gate": ["codex"]}, {"gate": ["pi"], "routes": [route]}):
        CONTRACT.check(request, PiConfig(), LiveSettings.parse(live))
    with pytest.raises(InvalidRequest, match=r"workspace\.setup is refused"):
        CONTRACT.check(request, PiConfig(), LiveSettings.parse({"gate": ["pi"]}))


def test_the_stock_workers_terminal_is_accepted_and_ignored():
    assert PiConfig.parse({"terminal": {"args": ["-a"]}}).model_dump() == PiConfig().model_dump()


@pytest.mark.parametrize(("stored", "kept"), [("claude-opus-5-5", ""), ("openai/gpt-5.5", "openai/gpt-5.5"), ("", "")])
def test_an_imported_model_is_kept_only_with_its_provider(stored, kept):
    record = CONTRACT.read_record({"session_id": "s", "pi_session_id": "n", "session_file": "/x", "model": stored})
    assert CONTRACT.sticky(PiRequest(), record, PiConfig.parse({"defaults": {"model": "new/default"}}))[0] == kept
    assert CONTRACT.record(record).items() >= {"pi_session_id": "n", "session_file": None}.items()


def test_the_lock_file_the_driver_and_the_manual_agree_on_the_versions():
    root, name = Path(__file__).parents[2], "@earendil-works/pi-coding-agent"
    packages = jsonio.loads((root / "infra/pi/package-lock.json").read_bytes())["packages"]
    locked = packages[f"node_modules/{name}"]
    assert (locked["version"], locked["engines"]["node"]) == (install.PI_VERSION, f">={install.NODE_VERSION}.0")
    assert f"{name}@{install.PI_VERSION}" in (root / "docs/pi.md").read_text()
    # With no address in the lock file, npm uses the registry of whoever installs it.
    assert all("integrity" in package and "resolved" not in package for path, package in packages.items() if path)


def test_an_id_finds_only_its_own_file(tmp_path):
    (file := tmp_path / "sessions" / "--srv--" / "2026_abc.jsonl").parent.mkdir(parents=True)
    file.touch()
    home = Home(tmp_path)
    for other in ("*", "a?c", "bc", "", "../abc"):
        assert home.session_file(other) is None
        home.forget(other)
    assert home.session_file("abc") == file
    file.unlink()
    assert home.session_file("abc") is None


def session_with(tmp_path, *messages):
    """A recorded session that goes on with these messages, whose ids are their positions."""
    entries = recorded("pi-tool-session")
    for number, message in enumerate(messages):
        entries.append({"type": "message", "id": str(number), "parentId": entries[-1]["id"], "message": message})
    (file := tmp_path / "session.jsonl").write_bytes(b"".join(jsonio.dumps(entry) + b"\n" for entry in entries))
    return file


def withdrawn(file):
    entries = map(jsonio.loads, file.read_bytes().splitlines())
    return sorted(entry["targetId"] for entry in entries if entry["type"] == "context_edit")


def refusal(text):
    return {"role": "assistant", "stopReason": "error", "errorMessage": text}


USER, TOO_LONG = {"role": "user", "content": []}, refusal("400 prompt is too long")
IMAGE = {"role": "toolResult", "content": [{"type": "image"}]}


@pytest.mark.parametrize(
    ("messages", "targets"),
    [
        ([USER, TOO_LONG], ["0"]),
        ([USER, refusal("529 overloaded"), USER, TOO_LONG], ["0", "2"]),
        ([USER, IMAGE, refusal("400 Could not process image")], ["1"]),
        ([USER, refusal("529 overloaded")], []),
        ([USER, TOO_LONG, {"role": "assistant", "stopReason": "stop"}], []),
    ],
)
def test_only_refused_input_is_withdrawn_and_only_once(tmp_path, messages, targets):
    file = session_with(tmp_path, *messages)
    kept = file.read_bytes()
    assert [history.withdraw_refused_input(file) for _ in range(2)] == [bool(targets), False]
    assert (withdrawn(file), file.read_bytes().startswith(kept)) == (targets, True)


@pytest.mark.parametrize("cwd", ["/a", "/a/much/longer/directory"])
def test_moving_a_session_changes_only_its_directory_and_never_shortens_it(tmp_path, cwd):
    file = session_with(tmp_path)
    first, *rest = file.read_bytes().splitlines()
    history.resumable(file, jsonio.loads(first)["id"], cwd)
    moved, *kept = file.read_bytes().splitlines()
    assert (jsonio.loads(moved), kept, len(moved) >= len(first)) == (jsonio.loads(first) | {"cwd": cwd}, rest, True)
