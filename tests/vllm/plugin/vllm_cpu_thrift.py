"""More of the plugin: what makes vLLM cheap on cores that many tests share. Benchmarks go without it."""

import functools
import os
import time

_CACHE_BYTES = 256 << 20


def install():
    from vllm.distributed.device_communicators import shm_broadcast
    from vllm.platforms.cpu import CpuPlatform

    check = CpuPlatform.check_and_update_config

    def check_and_economize(_, config):
        check(config)
        # On a CPU vLLM always spawns its engine and workers, and each then imports everything again.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        cache = config.cache_config
        cache.kv_cache_memory_bytes = min(cache.kv_cache_memory_bytes, _CACHE_BYTES)

    CpuPlatform.check_and_update_config = classmethod(check_and_economize)
    # Its engine and workers would each spin on a core for a second after every message.
    shm_broadcast.sched_yield = functools.partial(time.sleep, 0.0005)
    waiting = shm_broadcast.SpinCondition
    waiting.__init__ = functools.partialmethod(waiting.__init__, busy_loop_s=0.005)
