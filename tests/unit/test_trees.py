import os
import subprocess
import sys

from turnpike_core.runtime.trees import prune, remove

NOBODY = 65534


def dig(root, depth, name="directory"):
    """A chain of directories with a file at the bottom. At 1,100 levels its path is longer than PATH_MAX."""
    here = os.open(root, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir(name, dir_fd=here)
        here, parent = os.open(name, os.O_RDONLY, dir_fd=here), here
        os.close(parent)
    os.close(os.open("file", os.O_CREAT, 0o644, dir_fd=here))
    os.close(here)


def test_a_tree_of_any_depth_is_removed_but_not_what_it_links_to(tmp_path):
    for name in ("tree", "outside"):
        (tmp_path / name).mkdir()
    (tmp_path / "outside" / "mine").touch()
    (tmp_path / "tree" / "link").symlink_to(tmp_path / "outside")
    dig(tmp_path / "tree", 1100)
    remove(tmp_path / "tree")
    assert [path.name for path in tmp_path.rglob("*")] == ["outside", "mine"]


def test_pruning_a_deep_tree_takes_only_its_empty_directories(tmp_path):
    dig(tmp_path, 1100)
    (tmp_path / "directory" / "empty" / "inside").mkdir(parents=True)
    prune(tmp_path)
    left = [path.name for path in (tmp_path / "directory").iterdir()]
    remove(tmp_path / "directory")
    assert left == ["directory"]


def test_unreadable_and_read_only_directories_are_removed(tmp_path):
    program = f"""
import os, pathlib
from turnpike_core.runtime.trees import remove
os.chdir({str(tmp_path)!r})
if os.getuid() == 0:  # permissions do not hold for root
    os.chown(".", {NOBODY}, {NOBODY})
    os.setuid({NOBODY})
os.makedirs("tree/a/b/c")
open("tree/a/b/c/file", "w").close()
for path, mode in (("tree/a/b/c", 0o500), ("tree/a/b", 0), ("tree/a", 0o400), ("tree", 0o100)):
    os.chmod(path, mode)
remove(pathlib.Path("tree"))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert not list(tmp_path.iterdir())
