"""The parts of torch.cuda that a CPU build lacks. The rest of it, `graph` and `stream` included, is torch's own."""

import itertools
import types

import torch

from emulator import native

_MEMORY = 8 * 2**30
_PROPERTIES = types.SimpleNamespace(
    name="Emulated GPU",
    major=8,
    minor=0,
    total_memory=_MEMORY,
    multi_processor_count=4,
    max_threads_per_multi_processor=2048,
    L2_cache_size=2**20,
)
_ids = itertools.count(1)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", torch.cuda._get_device_index(device, optional=True)))

    @property
    def cuda_stream(self):
        return self.stream_id


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing, blocking=blocking)


class CUDAGraph:
    def __init__(self):
        self._id, self._pool, self._is_captured = next(_ids), None, False

    def capture_begin(self, pool=None, capture_error_mode="global", check_input_liveness=False):
        if self._pool:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        self._pool = pool or (next(_ids), 0)
        mode = ["global", "thread_local", "relaxed"].index(capture_error_mode)
        native.call("capture_begin", self._id, sum(self._pool), mode)

    def capture_end(self):
        native.call("capture_end", self._id)
        self._is_captured = True

    def replay(self):
        self._check_captured("replay")
        native.call("replay", self._id)

    def pool(self):
        self._check_captured("pool")
        return self._pool

    def reset(self, call=native.call):  # At exit, modules are emptied before the last graphs go.
        call("reset", self._id)
        self._pool, self._is_captured = None, False

    __del__ = reset

    def _check_captured(self, method):
        if not self._is_captured:
            raise RuntimeError(f"Called CUDAGraph::{method} without a preceding successful capture.")


def _set_device(index):
    if index > 0:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return 0 if index == 0 else -1


def _identity(stream):
    return stream.stream_id, stream.device_index, stream.device_type


def _memory_stats(device):
    def counts(name):
        return {"all": {"current": native.number(name).value, "peak": native.number(f"most_{name}").value}}

    return {"allocated_bytes": counts("allocated"), "reserved_bytes": counts("reserved")}


def _reset_peaks(device):
    for name in ("allocated", "reserved"):
        native.number(f"most_{name}").value = native.number(name).value


def _resize(storage, size):
    if not storage.is_cuda:
        return torch._C.StorageBase.resize_(storage, size)
    native.call("resize", storage._cdata, size)
    return storage


def _clone(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def install():
    torch.UntypedStorage.clone = _clone
    torch.UntypedStorage.resize_ = _resize
    sync_debug_mode = native.number("sync_debug_mode")
    bindings = {
        "_cuda_getDeviceCount": lambda: 1,
        "_cuda_getDevice": lambda: 0,
        "_cuda_setDevice": _set_device,
        "_cuda_getCurrentStream": lambda device: _identity(torch._C._accelerator_getStream(0)),
        "_cuda_getCurrentRawStream": lambda device: torch._C._accelerator_getStream(0).stream_id,
        "_cuda_getDefaultStream": lambda device: (0, *_identity(torch._C._accelerator_getStream(0))[1:]),
        "_cuda_setStream": lambda **identity: torch._C._accelerator_setStream(torch.Stream(**identity)),
        "_cuda_synchronize": lambda: torch._C._accelerator_synchronizeDevice(0),
        "_cuda_get_sync_debug_mode": lambda: sync_debug_mode.value,
        "_cuda_set_sync_debug_mode": lambda mode: setattr(sync_debug_mode, "value", mode),
        "_cuda_emptyCache": lambda: native.call("empty_cache"),
        "_cuda_memoryStats": _memory_stats,
        "_cuda_resetPeakMemoryStats": _reset_peaks,
        "_host_emptyCache": lambda: None,
    }
    vars(torch._C).update(bindings)
    graphs = {
        "CUDAGraph": CUDAGraph,
        "_graph_pool_handle": lambda: (0, next(_ids)),
        "_cuda_isCurrentStreamCapturing": lambda: torch._C._accelerator_getStream(0).is_capturing(),
    }
    vars(torch.cuda.graphs).update(graphs)
    vars(torch.cuda).update(
        _initialized=True,
        _exchange_device=_set_device,
        _maybe_exchange_device=_set_device,
        _get_device_properties=lambda device: _PROPERTIES,
        default_generators=(torch.Generator("cuda"),),
        device_count=lambda: 1,
        is_bf16_supported=lambda including_emulation=True: True,
        mem_get_info=lambda device=None: (_MEMORY - native.number("reserved").value, _MEMORY),
        Stream=Stream,
        Event=Event,
        CUDAGraph=CUDAGraph,
    )
