"""The one check that every sampler goes through."""

import json
from itertools import islice


def passes(sampler):
    """Batches from pass after pass, as a training loop draws them from a cyclic sampler."""
    while True:
        yield from sampler


def check_resumes_at_every_step(build, *, steps, samples_per_step=None, draw=iter):
    """A fresh `build()` given the state after any step must yield what the first one went on to yield.

    Where every step takes `samples_per_step`, so must `build(consumed=...)`, and a state that was
    saved for that count after the sampler had run ahead.
    """
    original = build()
    states, batches = [original.state_dict()], []
    for batch in islice(draw(original), steps):
        batches.append(batch)
        states.append(original.state_dict())
    assert len(batches) == steps
    for step, state in enumerate(states):
        resumed = [build()]
        resumed[0].load_state_dict(json.loads(json.dumps(state)))
        if samples_per_step:
            assert original.state_dict(consumed=step * samples_per_step) == state
            resumed.append(build(consumed=step * samples_per_step))
        for sampler in resumed:
            assert sampler.state_dict() == state
            assert list(islice(draw(sampler), steps - step)) == batches[step:], f"resumed after {step} steps"
            assert sampler.state_dict() == states[-1]
