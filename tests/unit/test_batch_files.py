"""What `turnpike batch` makes of a file, and of a turn's reply."""

import json

import pytest

from turnpike_cli.batch.attempts import Attempt, Standing
from turnpike_cli.batch.jobs import Order, plan
from turnpike_cli.batch.rows import read_sheet
from turnpike_core.errors import ConfigError

API, WEB = "https://git.example.com/team/api.git", "git@git.example.com:team/web.git"
CLEAN = f'repo,ref,prompt\n{API},1.10,"Fix the café, then ""test"""\n{WEB},,"Two\nlines"\n'
REQUESTS = [
    {"prompt": 'Fix the café, then "test"', "workspace": {"repo": API, "ref": "1.10"}},
    {"prompt": "Two\nlines", "workspace": {"repo": WEB}},
]
YAML = f"""\
- &first
  repo: {API}
  ref: 1.10  # not 1.1
  prompt: Fix the café, then "test"
- <<: *first
  repo: {WEB}
  ref: ~
  prompt: |
    Two
    lines
"""
JSON = json.dumps([{"prompt": request["prompt"], **request["workspace"]} for request in REQUESTS], indent="\t")


@pytest.fixture
def jobs(tmp_path):
    def read(content, name="rows.csv", *, encoding=None, cells=None, fields=None, agent="claude", **order):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return plan(path, read_sheet(path, encoding), Order(agent, cells or {}, fields or {}, **order))

    return read


def keys(jobs):
    return [job.key for job in jobs]


@pytest.mark.parametrize(
    ("content", "name", "lines"),
    [
        (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), "excel.csv", [2, 3]),
        (CLEAN.replace("\n", "\r"), "mac.csv", [2, 3]),
        (
            f'repo\tref\tprompt\n{API}\t1.10\tFix the café, then "test"\n{WEB}\t\t"Two\nlines"'.encode("utf-16"),
            "u.txt",
            [2, 3],
        ),
        (
            f"sep=;\nOur repositories;;;\n;;;\n; Repository ;Branch;PROMPT;Owner;;\n"
            f'0;{API} ;1.10;"Fix the café, then ""test""";Zoë\n;;;\n1;{WEB};;"Two\nlines"\n',
            "titled.csv",
            [5, 7],
        ),
        (f"```csv\n{CLEAN}```\n", "pasted.csv", [3, 4]),
        (CLEAN.replace(f"\n{WEB}", f"\n\ufeffrepo,ref,prompt\n{WEB}"), "joined.csv", [2, 4]),
        (YAML, "rows.YML", [1, 5]),
        (YAML.replace("\n", "\r\n").encode("utf-16"), "notepad.yaml", [1, 5]),
        (JSON, "tabs.json", [2, 7]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_file_as_people_save_it_gives_the_jobs_of_a_clean_one(jobs, content, name, lines):
    read = jobs(content, name)
    assert [job.request for job in read] == REQUESTS
    assert [job.line for job in read] == lines
    assert keys(read) == keys(jobs(CLEAN))


def test_another_encoding_is_never_guessed(jobs):
    with pytest.raises(ConfigError, match=r"line 2: this is not UTF-8; .* --encoding"):
        jobs(CLEAN.encode("cp1252"))
    assert [job.request for job in jobs(CLEAN.encode("cp1252"), encoding="cp1252")] == REQUESTS


def test_a_bare_list_is_of_repositories_and_one_column_keeps_its_commas(jobs):
    listed = jobs(f"# ours, all of them\n{API}  # old, but used\n\n{WEB}\n", "repos.txt", cells={"prompt": "go"})
    assert [(job.name, job.workspace["repo"]) for job in listed] == [("api", API), ("web", WEB)]
    assert [job.request for job in jobs("prompt\nThis, then that\n")] == [
        {"prompt": "This, then that", "workspace": {}}
    ]


def test_what_is_not_used_is_remarked_on(tmp_path):
    (path := tmp_path / "rows.csv").write_text(f"Title\nrepo,owner,URL,Default branch\n{API},Ada\n")
    assert read_sheet(path).remarks == [
        'Columns that are not used: "owner", "URL", "Default branch".',
        "Line 1 is above the header, and is not used.",
    ]


def test_a_row_comes_before_a_flag_and_a_flag_before_the_files_default(jobs):
    content = f"prompt: file\ncheck: true\nmodel: file\nrepos:\n  - {API}\n  - {{repo: '{WEB}', model: row}}\n"
    first, second = jobs(content, "b.yaml", cells={"model": "flag"}, fields={"workspace": {"keep": [".env"]}})
    assert first.request == {
        "prompt": "file",
        "check": "true",
        "model": "flag",
        "workspace": {"repo": API, "keep": [".env"]},
    }
    assert second.request["model"] == "row"


@pytest.mark.parametrize(
    ("content", "name", "saying"),
    [
        ("", "a.csv", "has no rows"),
        ("repo,prompt\n", "a.csv", "has no rows"),
        (f"repo\n{API}\n", "a.csv", "line 2: it has no prompt"),
        (f"repo,prompt,chek\n{API},go,x\n", "a.csv", 'line 1: there is no column "chek"; did you mean check?'),
        (f"repo,prompt,Check command\n{API},go,x\n", "a.csv", "did you mean check?"),
        (f"Repo URL,prompt\n{API},go\n", "a.csv", 'line 1: there is no column "Repo URL"; did you mean repo?'),
        (f"sshUrl,prompt\n{WEB},go\n", "a.csv", "did you mean repo?"),
        (f"repo,prompt,check\n{API},go,#N/A\n", "a.csv", "line 2: check is a spreadsheet's error value"),
        (f"repo,prompt\n{API},#NAME?\n", "a.csv", "line 2: prompt is a spreadsheet's error value"),
        (f"repo,prompt\n{API} main,go\n", "a.csv", "line 2: repo is a URL with a space in it"),
        (f"repo,prompt,Repository\n{API},go,x\n", "a.csv", "line 1: there are two columns for repo"),
        (f"repo,prompt\n{API},this, then that\n", "a.csv", "line 2: it has more cells than the header"),
        (f'repo,prompt\n{API},"open\n{WEB},go\n', "a.csv", "line 2: the quotes do not match"),
        (f"{API},go\n", "a.csv", "line 1: this is neither a repository alone, nor a header"),
        (f'repo,prompt\n{API},"a\nb"\n,go\n', "a.csv", "line 4: it has no repo"),
        (
            f"repo,prompt,name\n{API},go,a\n{API},go,b\n",
            "a.csv",
            "line 3: it has the same repo, ref, prompt and check as line 2",
        ),
        ("repo,prompt\nexample.com/api,go\n", "a.csv", "line 2: repo is neither a URL nor an absolute local path"),
        (f"repo,prompt,ref\n{API},go,a..b\n", "a.csv", "line 2: ref is not the name of a branch"),
        (f"repo,prompt,pool\n{API},go,no such pool!\n", "a.csv", "line 2: pool: "),
        ("repo,prompt\nhttps://ada:hunter2@example.com/a,go\n", "a.csv", "line 2: repo holds credentials"),
        ("- https://hunter2@example.com/a: x\n", "a.yaml", "line 1: unknown key"),
        ("- repo: https://hunter2@example.com/a\n prompt: go\n", "a.yaml", "line 2: not valid YAML"),
        ("- prompt:\xa0go\n  check: x\n", "a.yaml", "line 1 has a no-break space"),
        ("- prompt: go\n  chek: x\n", "a.yaml", "line 2: unknown key; did you mean check?"),
        ("- prompt: go\n  prompt: again\n", "a.yaml", "line 2: prompt is set twice"),
        ("- prompt: go\n  check: [ -f x ]\n", "a.yaml", "line 2: check must be text"),
        ("- prompt: go\n  check: ! grep -q unittest x\n", "a.yaml", "line 2: check begins with `!`"),
        ("- prompt: Fix bug #12, and test it\n", "a.yaml", "line 1: prompt has a `#`"),
        ("- prompt: go\n  check: #!/bin/sh\n", "a.yaml", "line 2: check has a `#`"),
        ("- prompt: go\n- prompt: \x1b\n", "a.yaml", "line 2: it has a control character"),
        ("prompt: go\n", "a.yaml", "line 1: expected one list"),
        ("rows: go\n", "a.yaml", "line 1: expected a list of rows"),
        ("- &a {<<: *a}\n", "a.yaml", "nested too deeply"),
    ],
)
def test_a_bad_row_is_named_by_its_line_and_never_quoted(jobs, content, name, saying):
    with pytest.raises(ConfigError) as refused:
        jobs(content, name)
    assert saying in str(refused.value)
    assert "hunter2" not in str(refused.value)


def test_all_bad_rows_are_named_at_once(jobs):
    with pytest.raises(ConfigError, match=r"(?s)2 bad rows:.*line 2: .*line 4: "):
        jobs(f"repo,prompt\nx,go\n{API},go\n{WEB},\n")


def test_a_row_is_known_by_its_work_and_not_by_how_that_is_done(jobs):
    def key(columns="", values="", **order):
        return keys(jobs(f"repo{columns}\n{API}{values}\n", cells={"prompt": "go"}, **order))[0]

    assert key() == "batch-api-ebc541465b9ce846"  # A release that changed this would pay for every row again.
    assert key(",name,model,pool,account,setup", ",n,m,p,a,s", fields={"max_session_cost_usd": 9}) == key()
    others = [key(f",{column}", ",other") for column in ("ref", "prompt", "check")]
    others += [
        key(round="2"),
        key(scripted=True),
        key(agent="codex"),
        key(fields={"files": [{"path": "a", "text": ""}]}),
    ]
    assert len({key(), *others}) == 8


def test_names_are_safe_and_distinct_as_files(jobs):
    names = ["../../etc/passwd", "-rf", "=cmd|x", "\x1b[2Ja\u202eb", "Süß", "su\u0308ß", "..", "𠀀" * 300]
    read = jobs("prompt,name\n" + "".join(f"{number},{name}\n" for number, name in enumerate(names)))
    suffixes = [job.key[-8:] for job in read]
    assert [job.name for job in read] == [
        *("etc-passwd", "rf", "cmd-x", "2Ja-b", f"Süß+{suffixes[4]}", f"süß+{suffixes[5]}"),
        *(read[6].key[-16:], "𠀀" * 48),
    ]


DENIED = {"warnings": [{"code": "tool_denied", "message": "no"}]}
PASSED, FAILED = ({"check": {"exit_code": code, "output": ""}} for code in (0, 3))


@pytest.mark.parametrize(
    ("reply", "checked", "files", "outcome", "detail"),
    [
        ({}, False, 1, "succeeded", ""),
        ({}, False, 0, "succeeded", "no file changed"),
        (PASSED, True, 1, "succeeded", ""),
        (FAILED, True, 1, "failed", "the check exited with 3"),
        ({"stop_reason": "length"}, False, 1, "failed", "the agent did not finish (length)"),
        ({"stop_reason": "length"} | PASSED, True, 1, "succeeded", ""),
        ({}, True, 1, "unchecked", "the check did not run"),
        ({"is_error": True, "result": "no credit"}, True, 1, "failed", "no credit"),
        ({"stop_reason": "aborted"}, True, 1, "stopped", "the turn was stopped"),
        (DENIED, False, 0, "failed", "a tool was denied, and no file changed; allow more with --set mode="),
        (DENIED, False, 1, "succeeded", ""),
        (DENIED | PASSED, True, 0, "succeeded", "a tool was denied, and no file changed"),
    ],
)
def test_how_a_reply_is_judged(jobs, reply, checked, files, outcome, detail):
    attempt, reply = Attempt(key="k", number=1), {"result": "", "is_error": False, "stop_reason": "end"} | reply
    attempt.settle({"outcome": reply, "phases_ms": {}, "cost_usd": None}, checked=checked)
    attempt.take_diff({"files": [{}] * files, "truncated": False}, "mode")
    standing = Standing(jobs(CLEAN)[0], {1: attempt})
    assert (standing.outcome, standing.is_due, standing.cost_usd) == (outcome, outcome != "succeeded", None)
    assert standing.detail.startswith(detail) if detail else not standing.detail
