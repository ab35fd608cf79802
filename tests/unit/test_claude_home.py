import os

from turnpike_functions.agents.claude.home import Home


def test_tidying_takes_abandoned_plugin_files_and_spares_those_being_written(tmp_path):
    (store := tmp_path / "plugins" / "store").mkdir(parents=True)
    for name in ("kept.json", "kept.json.tmp.old", "kept.json.tmp.new"):
        (store / name).touch()
        if not name.endswith("new"):
            os.utime(store / name, (0, 0))
    Home(tmp_path).tidy(1, tmp_path / "scratch", [])
    assert sorted(path.name for path in store.iterdir()) == ["kept.json", "kept.json.tmp.new"]
