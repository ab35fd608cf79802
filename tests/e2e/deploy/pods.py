"""A rendered pod under bubblewrap, with its volumes, root, user and variables, and the image's own ENTRYPOINT.

This machine's programs stand in for the image's. Its network is the pod's too, so its ports move to loopback.
A masked /proc is as a runtime makes it. Of a seccomp profile, only the ban on user namespaces is imitated.
"""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.e2e.deploy.chart import pod
from tests.e2e.deploy.containers import Image
from tests.e2e.deploy.support import ROOT, SEARCH_PATH, tool
from tests.harness import sandbox
from turnpike_dev.services import Service

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl")
_INIT_FOLDER = "/opt/init"
_MASKED = "/proc/interrupts"


def bubblewrap():
    """The start of a command. This skips the test on a system that has no such namespaces."""
    if sys.platform != "linux":
        pytest.skip("bubblewrap needs Linux")
    command = [tool("bwrap"), "--unshare-user", "--unshare-pid", "--die-with-parent", "--cap-drop", "ALL"]
    if subprocess.run([*command, "--ro-bind", "/", "/", "--proc", "/proc", "true"], capture_output=True).returncode:
        pytest.skip("this system gives no process namespaces of its own")
    return command


class Pod(Service):
    def __init__(self, local, objects, deployment, name, secrets):
        """Where the tests run as root, a pod that is to have a user namespace needs a directory open to `nobody`."""
        self.spec = pod(objects, deployment)
        (self.container,) = self.spec["containers"]
        super().__init__(self.container["args"][0], local.directory / name, local.reserve_port(), {}, {})
        self._objects, self._secrets, self._image = objects, secrets, Image()
        context = self.spec["securityContext"] | self.container["securityContext"]
        uid, gid = self._image.user.split(":")
        self.uid, gid = str(context.get("runAsUser", uid)), str(context.get("runAsGroup", gid))

        self.environment = {"PATH": f"{SEARCH_PATH}:{_INIT_FOLDER}", "HOME": self._image.home}
        self.environment |= self._image.environment | self._variables(secrets)
        self._declared_port = int(self.environment["TURNPIKE_HTTP_PORT"])
        self.environment |= {"TURNPIKE_HTTP_HOST": "127.0.0.1", "TURNPIKE_HTTP_PORT": str(self.port)}
        if self.role == "web":
            (published,) = objects["Service", deployment]["spec"]["ports"]
            page = {"name": published["targetPort"], "containerPort": int(self.environment["TURNPIKE_WEB_PORT"])}
            assert (page in self.container["ports"], self.environment["TURNPIKE_WEB_HOST"]) == (True, "*")
            self.page_url = f"http://127.0.0.1:{(port := local.reserve_port())}"
            self.environment |= {"TURNPIKE_WEB_HOST": "127.0.0.1", "TURNPIKE_WEB_PORT": str(port)}
        if self.spec.get("hostUsers") is False:
            self.environment |= sandbox.VARIABLES

        # Of a root that is not read-only, the user may write to these.
        mounts = [] if context.get("readOnlyRootFilesystem") else self._writable(self._image.home, "/tmp", "/var/tmp")
        mounts += [*self._volumes(), *self._programs(gid), "--proc", "/proc", "--dev", "/dev", "--remount-ro", "/"]
        if context.get("procMount") != "Unmasked":
            mounts += ["--ro-bind", "/dev/null", _MASKED]
        if context["seccompProfile"]["type"] != "Unconfined":
            mounts.append("--disable-userns")
        identity = ["--as-pid-1", "--uid", self.uid, "--gid", gid, "--chdir", self._image.home]
        self.command = [*bubblewrap(), *identity, *mounts, *self._image.entrypoint, *self.container["args"]]

    def probe(self, kind):
        """The status that the kubelet's probe of this kind gets."""
        request = self.container[f"{kind}Probe"]["httpGet"]
        assert {"name": request["port"], "containerPort": self._declared_port} in self.container["ports"]
        return self.get(request["path"])[0]

    def terminate(self):
        """The kubelet signals process 1."""
        for init in psutil.Process(self.pid).children() if self.running else []:
            init.send_signal(signal.SIGTERM)

    def _variables(self, secrets):
        found = {}
        for source in self.container.get("envFrom", []):
            found |= secrets[source["secretRef"]["name"]]
        for entry in self.container["env"]:
            match entry:
                case {"value": value}:
                    found[entry["name"]] = value
                case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                    found[entry["name"]] = self.name
                case {"valueFrom": {"secretKeyRef": reference}}:
                    if reference["key"] in secrets[reference["name"]] or not reference["optional"]:
                        found[entry["name"]] = secrets[reference["name"]][reference["key"]]
                case _:
                    raise NotImplementedError(entry)
        return found

    def _volumes(self):
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            path = mount["mountPath"]
            match volumes[mount["name"]]:
                case {"configMap": {"name": name}}:
                    for file, content in self._objects["ConfigMap", name]["data"].items():
                        yield from self._file(f"{path}/{file}", content)
                case {"secret": {"secretName": name, "items": items}}:
                    for item in items:
                        (self._folder(path) / item["path"]).write_text(self._secrets[name][item["key"]])
                    yield from ("--ro-bind", self._folder(path), path)
                case {"emptyDir": _}:
                    yield from ("--ro-bind" if mount.get("readOnly") else "--bind", self._folder(path), path)
                case other:
                    raise NotImplementedError(other)

    def _programs(self, gid):
        for path in (*_SYSTEM, sys.base_prefix, sys.prefix, ROOT):
            yield from ("--ro-bind-try", path, path)
        yield from ("--ro-bind", tool("tini"), f"{_INIT_FOLDER}/tini", "--dir", self._image.home, "--dir", "/tmp")
        yield from ("--ro-bind", tool("bwrap"), self._image.environment["TURNPIKE_BWRAP_EXECUTABLE"])
        users = {"/etc/passwd": f"turnpike:x:{self.uid}:{gid}::{self._image.home}:/bin/bash\n"}
        for path, content in (self._image.files | users).items():
            yield from self._file(path, content)

    def _writable(self, *paths):
        return [word for path in paths for word in ("--bind", self._folder(path), path)]

    def _folder(self, path):
        (folder := self.directory / "root" / Path(path).relative_to("/")).mkdir(parents=True, exist_ok=True)
        return folder

    def _file(self, path, content):
        (file := self._folder(Path(path).parent) / Path(path).name).write_text(content)
        return "--ro-bind", file, path
