from importlib import metadata

VERSION = metadata.version("iii-turnpike")
