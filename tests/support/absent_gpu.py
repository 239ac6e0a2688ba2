"""A GPU that is not there, for a CUDA build of torch.

It answers what Inductor and Triton ask about the device. They then generate and compile real code for it, and only the
timing of kernels is left out. The library cannot be opened.
"""

import subprocess
from types import SimpleNamespace

import torch

PROPERTIES = SimpleNamespace(
    name="absent",
    gcnArchName="absent",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    shared_memory_per_block_optin=232448,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
)


def pretend(monkeypatch, folder):
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import select_algorithm
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    subprocess.run(["gcc", "-shared", "-xc", "/dev/null", "-o", folder / "libcuda.so"], check=True)
    monkeypatch.setenv("LIBRARY_PATH", str(folder))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder / "triton"))
    answers = {
        "get_device_properties": PROPERTIES,
        "get_device_capability": (9, 0),
        "get_device_name": "absent",
        "current_device": 0,
        "set_device": None,
        "synchronize": None,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *args, answer=answer: answer)
    for name in ("get_device_properties", "current_device", "synchronize"):
        monkeypatch.setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    for name in ("exchange_device", "maybe_exchange_device"):
        monkeypatch.setattr(CudaInterface, name, staticmethod(lambda index: 0))
    for name in ("is_available", "is_bf16_supported"):
        monkeypatch.setattr(CudaInterface, name, staticmethod(lambda **keywords: True))
    monkeypatch.setattr(CudaInterface.Worker, "get_device_properties", staticmethod(lambda *args: PROPERTIES))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0)
    target = GPUTarget("cuda", 90, 32)
    utils = SimpleNamespace(
        load_binary=lambda *args: (None, 1, 32, 0, 1024), get_device_properties=lambda index: {"max_shared_mem": 232448}
    )
    active = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        launcher_cls=lambda *args: SimpleNamespace(),
        utils=utils,
    )
    monkeypatch.setattr(driver, "_active", active)
    monkeypatch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)

    def example(size, stride, dtype, device, extra_size):
        return torch.empty(2**40, dtype=dtype, device="meta").as_strided(size, stride)

    def keep_first(tuner, *args, stream, **keywords):
        tuner.precompile()
        tuner.save_gpu_kernel(stream, tuner.launchers[0])

    monkeypatch.setattr(select_algorithm, "rand_strided", example)
    monkeypatch.setattr(CachingAutotuner, "run", keep_first)
