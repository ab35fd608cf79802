"""The sandbox as a host. `host.py` starts programs, `mounts.py` says what they see, `vetting.py` what they must not,
and `shield.py` keeps the handler from following the links that they make."""
