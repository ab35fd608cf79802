"""The programs that infra/tools.sh installs. A test that needs one is marked `tools`."""

import os
import shutil
from pathlib import Path
from urllib.parse import quote

from turnpike_core.agents import AGENTS
from turnpike_dev.environment import SYSTEM_PATH

TOOLS = Path(__file__).parents[2] / ".tools"
NEWEST = TOOLS / "newest"
"""What infra/newest.sh installs. Its `bin` has NATS, and Valkey as `redis-server`."""
PI = TOOLS / "pi" / "bin" / "pi"
OPENCODE = TOOLS / "opencode" / "bin" / "opencode"
_INSTALLED = os.pathsep.join((str(PI.parent), str(OPENCODE.parent)))
AGENT_PATH = os.pathsep.join((_INSTALLED, *SYSTEM_PATH))
"""The `PATH` of a test's handlers."""
_V8_FLAGS = "--no-opt --no-maglev --liftoff-only --semi-space-growth-factor=32"  # NODE_OPTIONS takes none of these.
_LEAN_NODE = f"process.getBuiltinModule('v8').setFlagsFromString('{_V8_FLAGS}')"
AGENT_VARIABLES = {
    "PATH": AGENT_PATH,
    # A test's CLI ends before optimised code pays for its compilation. This saves OpenCode and pi a third or so.
    "BUN_JSC_useDFGJIT": "0",
    "BUN_JSC_thresholdForJITAfterWarmUp": "5000",  # These two are ten times the default.
    "BUN_JSC_thresholdForJITSoon": "1000",
    "MIMALLOC_PURGE_DELAY": "-1",  # Bun would give memory back that it soon needs again.
    "NODE_OPTIONS": f"--max-semi-space-size=64 --import=data:text/javascript,{quote(_LEAN_NODE)}",
    # pi keeps its compiled code under TMPDIR, which is new for each process. `pi --version` fills this one.
    "NODE_COMPILE_CACHE": str(TOOLS.with_name(".pytest_cache") / "node"),
}
"""What a test's agents get besides the scripted environment."""


def prepare_opencode(home):
    """Make OpenCode's starts in this home a quarter cheaper. Gives the variables, which suit no lasting process."""
    # Without these it would load npm at every start, and fail to install a package that no test needs.
    (config := home / ".config" / "opencode").joinpath("node_modules").mkdir(parents=True, exist_ok=True)
    (config / "package-lock.json").write_text('{"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}')
    return {"BUN_JSC_useGC": "0"}


def is_ci():
    """In CI no test may be left out for lack of something."""
    return os.environ.get("CI", "false") not in ("", "false")


def installed_agents():
    """The agents whose CLI is here. CI fails before any test if it cannot install them all."""
    return [name for name, entry in AGENTS.items() if entry.is_packaged or shutil.which(name, path=_INSTALLED)]
