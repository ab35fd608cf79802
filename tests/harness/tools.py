"""The programs that infra/tools.sh installs. A test that needs one is marked `tools`."""

import os
from pathlib import Path

from turnpike_dev.environment import SYSTEM_PATH

TOOLS = Path(__file__).parents[2] / ".tools"
PI = TOOLS / "pi" / "bin" / "pi"
AGENT_PATH = os.pathsep.join((str(PI.parent), *SYSTEM_PATH))
"""The `PATH` of a test's handlers."""
