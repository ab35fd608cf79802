"""Units, and the bounded types that settings and requests share."""

from typing import Annotated

from pydantic import ByteSize, Field

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
DAY = 86_400.0

# A name is safe as one token of a subject, in a key and as a configuration id.
Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,39}$")]
Size = Annotated[ByteSize, Field(gt=0)]
# These types are bounded, so that whole numbers stay whole when they pass through Lua.
Count = Annotated[int, Field(ge=0, le=10**9)]
Seconds = Annotated[float, Field(gt=0, le=10**10)]
