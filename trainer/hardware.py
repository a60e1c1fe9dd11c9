"""GPUs, by their makers' data sheets."""

from typing import NamedTuple


class Gpu(NamedTuple):
    memory_gib: float
    """What CUDA can use of it."""
    teraflops: float
    """In dense bfloat16."""
    link_bytes_per_s: float
    """To the other GPUs of its node, in one direction."""

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * 2**30)


GPUS = {
    "H100 PCIe": Gpu(79.1, 756, 64e9),
    "H100 NVL": Gpu(93.0, 835, 64e9),
    "H200 NVL": Gpu(139.7, 835, 64e9),
    "H100": Gpu(79.1, 989, 450e9),
    "H200": Gpu(139.7, 989, 450e9),
    "B200": Gpu(178.3, 2250, 900e9),
    "A100-SXM4-40GB": Gpu(39.4, 312, 300e9),
    "A100": Gpu(79.1, 312, 300e9),
    "L40S": Gpu(44.3, 362, 32e9),
}
"""By a part of the name that the driver gives. The first that matches counts."""
