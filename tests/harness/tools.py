"""The programs that infra/tools.sh installs. A test that needs one is marked `tools`."""

import os
import shutil
from pathlib import Path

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
AGENT_VARIABLES = {
    "PATH": AGENT_PATH,
    # A test's CLI ends before optimised code pays for its compilation. This saves OpenCode a third of its time.
    "BUN_JSC_useDFGJIT": "0",
    # pi keeps its compiled code under TMPDIR, which is new for each process. `pi --version` fills this one.
    "NODE_COMPILE_CACHE": str(TOOLS.with_name(".pytest_cache") / "node"),
}
"""What a test's agents get besides the scripted environment."""


def is_ci():
    """In CI no test may be left out for lack of something."""
    return os.environ.get("CI", "false") not in ("", "false")


def installed_agents():
    """The agents whose CLI is here. CI fails before any test if it cannot install them all."""
    return [name for name, entry in AGENTS.items() if entry.is_packaged or shutil.which(name, path=_INSTALLED)]
