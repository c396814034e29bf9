import argparse
import asyncio

from tests.support.stand_in_engines import STAND_INS


async def serve(options):
    engine = STAND_INS[options.engine]()
    engine.port = options.port
    await engine.start(options.host)
    print(engine.ready_line, flush=True)
    await asyncio.Event().wait()


parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("engine", choices=STAND_INS)
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int, required=True)
# The real engine's other arguments are ignored.
asyncio.run(serve(parser.parse_known_args()[0]))
