"""A PyTorch device as a Ray actor. Only the actor's own process imports torch."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import ray

from opgraph.errors import ClusterError
from runtime.ray_backend.actor import BaseActor, HostInfo

if TYPE_CHECKING:
    from runtime.torch_backend.rendezvous import Address


def gpu_index(assigned: str, visible: str | None) -> int:
    """CUDA's number for the GPU that Ray assigned. Ray hides the others, unless told not to."""
    return visible.split(",").index(assigned) if visible else int(assigned)


@ray.remote(max_concurrency=3, concurrency_groups={"steps": 1})  # type: ignore[call-overload]
class TorchDeviceActor(BaseActor):
    """It is set up by the thread that takes the steps, since a thread has its own current GPU."""

    def __init__(self, rank: int, cores: Sequence[int]) -> None:
        super().__init__(rank, cores)
        try:
            import torch
        except ModuleNotFoundError as error:
            raise RuntimeError("PyTorch is missing: pip install 'shardtune[torch]'") from error
        self._place = torch.device("cpu")
        if assigned := ray.get_gpu_ids():
            index = gpu_index(str(assigned[0]), os.environ.get("CUDA_VISIBLE_DEVICES"))
            self._place = torch.device("cuda", index)

    def host_info(self) -> HostInfo:
        import torch

        host = super().host_info()
        if self._place.type == "cpu":
            return host
        if not (torch.cuda.is_available() and torch.distributed.is_nccl_available()):
            raise ClusterError(
                f"device {self._rank} has a GPU, but its PyTorch {torch.__version__} cannot use "
                "it. Install a build with CUDA and NCCL on every node."
            )
        gpu = torch.cuda.get_device_properties(self._place)
        free, _ = torch.cuda.mem_get_info(self._place)
        return host._replace(processor=gpu.name, memory=gpu.total_memory, free_memory=free)

    @ray.method(concurrency_group="steps")
    def open_rendezvous(self, on_one_host: bool) -> Any:
        """Gives the address at which to meet, on rank 0."""
        from runtime.torch_backend.rendezvous import Rendezvous

        self._rendezvous = Rendezvous(None if on_one_host else ray.util.get_node_ip_address())
        return self._rendezvous.open() if self._rank == 0 else None

    @ray.method(concurrency_group="steps")
    def connect(self, address: Address, size: int, threads: int) -> None:
        import torch

        from runtime.torch_backend.device import TorchDevice

        torch.set_num_threads(threads)
        self._rendezvous.join(address, self._rank, size, self._place)
        self._device = TorchDevice(self._place)
