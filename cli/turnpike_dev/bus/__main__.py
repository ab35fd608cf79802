"""Runs the stand-in bus until SIGTERM or SIGINT."""

import argparse
import asyncio
import logging
import signal

from turnpike_dev.bus import BusOptions, StandInBus


async def serve(options: BusOptions, port: int) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with StandInBus(options, port):
        await stop.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description="A stand-in for the iii engine, on loopback.")
    parser.add_argument("--port", type=int, default=49134)
    parser.add_argument("--feature", action="append", default=[])
    for name, default in vars(BusOptions()).items():
        if isinstance(default, bool):
            parser.add_argument(f"--{name.replace('_', '-')}", action=argparse.BooleanOptionalAction, default=default)
    switches = vars(parser.parse_args())
    port, features = switches.pop("port"), tuple(switches.pop("feature"))
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("websockets").setLevel(logging.WARNING)
    asyncio.run(serve(BusOptions(features=features, **switches), port))


if __name__ == "__main__":
    main()
