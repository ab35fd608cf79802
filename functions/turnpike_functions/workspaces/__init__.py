"""A handler's copies of its sessions' workspaces."""

from turnpike_functions.workspaces.manager import Workspaces
from turnpike_functions.workspaces.workspace import Workspace

__all__ = ["Workspace", "Workspaces"]
