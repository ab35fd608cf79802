import pytest

from turnpike_functions.agents.codex.wrappers import needs_exec

PASS_ON = 'exec "$(dirname "$0")/codex" "$@"'


@pytest.mark.parametrize(
    "text",
    [
        f'if [ "$1" = exec ]; then set -- "$@" --ephemeral; fi\n{PASS_ON}',
        f'test "$1" = exec && set -- "$@" --ephemeral\n{PASS_ON}',
        f'[ exec != "$1" ] && {PASS_ON}\naudited "$@"',
        'case $1 in exec|e) exec audited "$@";; esac',
        'case " $* " in *" exec "*) exec audited "$@";; esac',
        'if sys.argv[1] == "exec":\n    sys.argv.append("--ephemeral")',
        'exec codex --sandbox read-only "$@"',
        'exec codex \\\n  -m small \\\n  "$@"',
        f"export CODEX_API_KEY=dummy\n{PASS_ON}",
    ],
)
def test_a_script_that_adds_what_the_server_would_miss_needs_exec_unless_it_names_the_server(tmp_path, text):
    (script := tmp_path / "codex").write_text(f"#!/bin/sh\n{text}\n")
    assert needs_exec(script)
    script.write_text(f"#!/bin/sh\n# This also suits app-server.\n{text}\n")
    assert not needs_exec(script)


@pytest.mark.parametrize(
    "text",
    [
        f"#!/bin/sh\n# Runs codex exec.\nexec 2>>log\nos=$(uname -s)\n{PASS_ON}",
        '#!/bin/sh\nexec asdf exec "codex" "$@"',
        '#!/bin/bash\nexec -a "$0" codex \\\n  -c model=small "${arguments[@]}"',
        "#!/usr/bin/env node\n/a/.exec(process.env.npm_execpath);\nprocess.execve(binary, process.argv.slice(2));",
        '\x7fELF "exec" --sandbox',
    ],
)
def test_a_launcher_or_a_program_keeps_the_server(tmp_path, text):
    (script := tmp_path / "codex").write_text(text)
    assert not needs_exec(script)
