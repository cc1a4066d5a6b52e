"""A reward of 1 for the completions that it was given while the engine was still generating."""

import time

from swift.plugin import orms

from swift_rl.rollout import Engine

real_generate, is_generating = Engine.generate, False


def generate(*args, **kwargs):
    global is_generating
    is_generating = True
    completions = real_generate(*args, **kwargs)
    time.sleep(0.2)  # For the calls that are on their way to the reward's thread.
    is_generating = False
    return completions


async def early(completions, **kwargs):
    return [float(is_generating)] * len(completions)


Engine.generate, orms["early"] = generate, early
