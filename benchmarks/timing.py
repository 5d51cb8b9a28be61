"""Interleaved measurements, so that a change in the machine's speed affects all candidates equally."""

import gc
import statistics
import time


async def measure_interleaved(samplers, round_count):
    """Call each async function in the dict `samplers` once per round, and return the median of each one's results."""
    samples = {name: [] for name in samplers}
    for _ in range(round_count):
        for name, take_sample in samplers.items():
            samples[name].append(await take_sample())
    return {name: statistics.median(values) for name, values in samples.items()}


async def measure_cpu_times(operations, *, round_count, sample_seconds):
    """Return this process's median CPU time, in microseconds, for one call of each async function in `operations`."""
    samplers = {name: await _create_sampler(operation, sample_seconds) for name, operation in operations.items()}
    # Without the freeze, a full collection would charge one operation for traversing the objects of all the others.
    gc.collect()
    gc.freeze()
    try:
        return await measure_interleaved(samplers, round_count)
    finally:
        gc.unfreeze()


async def _create_sampler(operation, sample_seconds):
    """Warm up `operation`, and return a function that repeats it for about `sample_seconds`."""
    await operation()
    sample_microseconds = sample_seconds * 1e6
    trial_count = 20 if await _measure_mean_time(operation, 1) < sample_microseconds / 20 else 2
    call_count = max(2, int(sample_microseconds / await _measure_mean_time(operation, trial_count)))
    return lambda: _measure_mean_time(operation, call_count)


async def _measure_mean_time(operation, call_count):
    start = time.process_time()
    for _ in range(call_count):
        await operation()
    return (time.process_time() - start) / call_count * 1e6
