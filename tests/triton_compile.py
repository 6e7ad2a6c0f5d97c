"""Compile the Triton kernels for real cards, with none at hand: python -m tests.triton_compile.

It runs in a process of its own, since the other tests use Triton's interpreter. A stand-in for the
driver names the card, so the kernels are called and specialised just as they are in a feed. For
each compiled kernel it prints its name, its registers, its bytes of spills and its kinds of store.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import loader
from loader.batching.backends.triton_backend import TritonBackend


def compiled_kernels(capability, path, options):
    kernels, run = [], triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **keywords):
        kernels.append(run(self, *arguments, warmup=True, **keywords))

    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(TritonBackend, "verified", lambda self, first_batch: self),
        mock.patch("loader.batching.options.choose_backend", lambda name, device: TritonBackend),
    ):
        options = options | {"dtype": getattr(torch, options.get("dtype", "float32"))}
        next(iter(loader.Feed(path, 64, augment=True, **options)))
    return kernels


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return int(usage["REG"]), int(usage["STACK"]) + int(usage["LOCAL"])


if __name__ == "__main__":
    for capability, path, options in json.loads(sys.argv[1]):
        for kernel in compiled_kernels(capability, path, options):
            registers, spills = resources(kernel)
            stores = sorted(set(re.findall(r"st\.global\.(\S+)", kernel.asm["ptx"])))
            found = {
                "name": kernel.name,
                "registers": registers,
                "spills": spills,
                "stores": stores,
            }
            print(json.dumps(found), flush=True)
