"""vkq's side of a heat. bench/race.py starts this twice: for the speeds, then for the start-up."""

import json
import sys
import time
from contextlib import closing
from typing import Any

from race_process import Heat

import vkq.cli  # noqa: F401  (the start-up that is timed includes the command's imports)
from vkq.api.loader import Loader
from vkq.api.options import Options
from vkq.dispatch.runner import DeviceRunner
from vkq.errors import Error
from vkq.tools.speed import SAMPLING, batch_speed, decode_speed, prefill_speed, random_prompt

_FIRST_PROMPT = 16  # tokens, as in a short question


def weight_bytes(runner: DeviceRunner[Any]) -> int:
    """The size of the buffers that a decode step reads and never writes."""
    tasks = [task for wave in runner.waves("decode", 1) for task in wave]
    read = {at.buffer for task in tasks for at in task.reads}
    return sum(buffer.size for buffer in read - {at.buffer for t in tasks for at in t.writes})


def measure(heat: Heat, timed: bool) -> dict[str, Any]:
    """Without `timed`, this is a user's start: the default context, a prompt and one token."""
    context = heat.context if timed else None
    options = Options(
        backend=heat.backend, device=heat.device, context=context, parallel=heat.sequences
    )
    start = time.time()
    with closing(Loader(heat.file, options)) as loader:
        engine = loader.start()
        loaded = time.time()
        figures = {"device": loader.backend.device, "load_s": loaded - start, "loaded_at": loaded}
        # The timed process does this too, which leaves these kernels compiled for the other.
        prompt = random_prompt(engine, min(_FIRST_PROMPT, heat.prompt))
        list(engine.generate(prompt, SAMPLING, 1))
        if not timed:
            return figures | {"first_token_at": time.time()}
        figures["prefill"] = prefill_speed(engine, heat.prompt, heat.repeats, heat.warm_up)
        if heat.sequences > 1:
            figures["decode"] = batch_speed(engine, heat.sequences, heat.tokens, heat.repeats, 0)
        else:
            figures["decode"] = decode_speed(engine, heat.tokens, heat.depth, heat.repeats, 0)
        return figures | {
            "device_bytes": engine.runner.device.lowering.memory.allocated,
            "weight_bytes": weight_bytes(engine.runner),
        }


if __name__ == "__main__":
    try:
        print(json.dumps(measure(Heat(**json.loads(sys.argv[1])), sys.argv[2] == "speed")))
    except Error as error:
        sys.exit(str(error))
