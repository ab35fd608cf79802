"""An operator's home, and what a driver makes of it for a sandbox. No program is started."""

import os
import sys
from pathlib import Path

from turnpike_core.agents import AGENTS
from turnpike_core.config.settings import Settings
from turnpike_core.contract.live import LiveSettings
from turnpike_functions.agents import Drivers
from turnpike_functions.hosts.grant import Grant


class Operator:
    def __init__(self, agent, root):
        self.entry, self.home, self.session = AGENTS[agent], root / "operator", root / "session"

    def write(self, files, *, under=None):
        for name, text in files.items():
            (path := (under or self.home) / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    async def inside(self, variables=None, *, config=None, live=None, **settings):
        """The session's driver, once its home is written."""
        settings = Settings(**{self.entry.executable_setting: sys.executable} | settings)
        outside = Drivers(settings, {"HOME": str(self.home), **(variables or {})})[self.entry.name]
        config = self.entry.contract.config_model.parse(config or {})
        driver = await outside.granting(Grant(), self.session, config, LiveSettings.parse(live))
        driver.reset_home()
        return driver

    def visible(self, driver):
        """All the text of the operator's that a sandbox could read."""
        roots = [self.session, *(path for path in driver.granted.programs if path.is_relative_to(self.home))]
        files = [
            *roots,
            *(Path(folder, name) for root in roots for folder, _, names in os.walk(root) for name in names),
        ]
        return "\n".join([*(file.read_text() for file in files if file.is_file()), *driver.environment.values()])


def routes(driver):
    return {api.name: (api.base_url, api.key.read(), dict(api.headers)) for api in driver.granted.apis}
