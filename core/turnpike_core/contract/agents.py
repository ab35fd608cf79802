"""The agents that Turnpike serves."""

from typing import Any

from turnpike_core.contract.agent import Contract
from turnpike_core.contract.claude import CLAUDE
from turnpike_core.contract.codex import CODEX

CONTRACTS: dict[str, Contract[Any, Any]] = {contract.name: contract for contract in (CLAUDE, CODEX)}
