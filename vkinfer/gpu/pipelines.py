"""Compute pipelines, built on demand, in parallel, and cached on disk."""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import astuple

from vkinfer.gpu import cache
from vkinfer.gpu.api import Handle, check, create, ffi, lib, vk
from vkinfer.gpu.capabilities import Capabilities
from vkinfer.gpu.description import Description
from vkinfer.gpu.findings import refuse_wrong
from vkinfer.gpu.instructions import with_spare_id
from vkinfer.gpu.kernel import Kernel, define
from vkinfer.gpu.memory_model import sharing_memory
from vkinfer.gpu.push_constants import push_constant_format
from vkinfer.gpu.slang import spirv
from vkinfer.gpu.statistics import Statistics, read_statistics
from vkinfer.gpu.subnormals import preserving_subnormals
from vkinfer.gpu.workers import Workers
from vkinfer.progress import Progress, silent

PUSH_CONSTANT_BYTES = 128  # the least that Vulkan guarantees


class Pipelines:
    """The compiled kernels of one device.

    Every pipeline has one layout: push constants, which hold buffer addresses, and no descriptor sets.
    """

    def __init__(
        self, device: Handle, description: Description, capabilities: Capabilities, wrong: dict[str, str]
    ) -> None:
        self._device, self._description, self.wrong = device, description, wrong
        self._driver = description.identity
        self._capabilities = capabilities
        self._built: dict[Kernel, Handle] = {}
        self._formats: dict[Kernel, str | None] = {}
        self._workers = Workers()
        push = vk.VkPushConstantRange(stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT, size=PUSH_CONSTANT_BYTES)
        info = vk.VkPipelineLayoutCreateInfo(pPushConstantRanges=[push])
        self.layout = create(lib.vkCreatePipelineLayout, "VkPipelineLayout", device, info)

    def __getitem__(self, kernel: Kernel) -> Handle:
        if kernel not in self._built:
            self.build([kernel])
        return self._built[kernel]

    def require_format(self, kernel: Kernel, format: str) -> None:
        """Raise unless arguments in this format of `struct` match the push constants of a kernel that is built."""
        if (expected := self._formats[kernel]) not in (format, None):
            raise TypeError(
                f"{kernel.path.name} takes the push constants {expected!r}, but was given {format!r} "
                "(Q is an address, I an integer, f a float and x a byte of padding)."
            )

    def build(self, kernels: Iterable[Kernel], progress: Progress = silent) -> None:
        """Builds the pipelines of the kernels that are new.

        Threads take turns at Slang, but the driver compiles for all at once.
        """
        missing = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._built]
        if not missing:
            return
        refuse_wrong(self._description, self.wrong, missing)
        self._each(self._build, missing, progress)

    def statistics(self, kernels: Iterable[Kernel], progress: Progress = silent) -> dict[Kernel, Statistics]:
        """Compile each kernel only to hear what the driver says of it. Its answers are cached on disk."""
        found = dict.fromkeys(kernels, Statistics(None, {}))

        def ask(kernel: Kernel) -> None:
            found[kernel] = self._statistics(kernel)

        self._each(ask, list(found), progress)
        return found

    def _each(self, job: Callable[[Kernel], None], kernels: list[Kernel], progress: Progress) -> None:
        self._workers = Workers()
        with closing(self._workers):
            progress("Compiling kernels", 0, len(kernels))
            for done, _ in enumerate(self._workers.each(job, kernels), 1):
                progress("Compiling kernels", done, len(kernels))

    def _code(self, kernel: Kernel) -> tuple[bytes, str]:
        """A kernel's SPIR-V, and the key under which to cache what this driver makes of it."""
        code = spirv(kernel, self._device_constants(kernel))
        code = sharing_memory(code) if kernel.counted else code
        code = preserving_subnormals(code, self._description.subnormal_widths)
        # NVIDIA's driver reuses what it made of the same code, and overlooks the flag that lets a dispatch have a base.
        code = with_spare_id(code) if kernel.sliced else code
        return code, f"{self._driver} {self._pinned_size(kernel)} {hashlib.sha256(code).hexdigest()}"

    def subgroup_size(self, kernel: Kernel) -> int:
        """The subgroup size that the kernel is compiled for."""
        return kernel.subgroup_size or self._capabilities.subgroup_size

    def _pinned_size(self, kernel: Kernel) -> int:
        """The subgroup size that the driver is told to use, or 1 if it is told none."""
        return self.subgroup_size(kernel) if self._description.can_pin_subgroup_size else 1

    def _device_constants(self, kernel: Kernel) -> str:
        constants = {"SUBGROUP_SIZE": self.subgroup_size(kernel), "HALF_SHUFFLES": self._capabilities.half_shuffles}
        constants["NATIVE_SHUFFLES"] = self._capabilities.native_shuffles
        constants["SUBNORMAL_HALVES"] = self._capabilities.subnormal_halves
        return "\n".join(define(name, value) for name, value in constants.items())

    def _build(self, kernel: Kernel) -> None:
        code, key = self._code(kernel)
        self._formats[kernel] = push_constant_format(code)
        # A cache for each pipeline: a model loads only its own, and processes never overwrite each other's work.
        saved = cache.read("pipelines", key)
        cache_info = vk.VkPipelineCacheCreateInfo(
            initialDataSize=len(saved or b""), pInitialData=saved and ffi.from_buffer(saved)
        )
        driver_cache = create(lib.vkCreatePipelineCache, "VkPipelineCache", self._device, cache_info)
        try:
            self._built[kernel] = self._create(kernel, code, driver_cache)
            if saved is None:
                cache.write("pipelines", key, self._contents(driver_cache))
        finally:
            lib.vkDestroyPipelineCache(self._device, driver_cache, ffi.NULL)

    def _statistics(self, kernel: Kernel) -> Statistics:
        code, key = self._code(kernel)
        if saved := cache.read("statistics", key):
            return Statistics(*json.loads(saved))
        tells = self._description.tells_statistics
        pipeline = self._create(kernel, code, ffi.NULL, vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR * tells)
        try:
            statistics = read_statistics(self._device, pipeline) if tells else Statistics(None, {})
        finally:
            lib.vkDestroyPipeline(self._device, pipeline, ffi.NULL)
        cache.write("statistics", key, json.dumps(astuple(statistics)).encode())
        return statistics

    def _create(self, kernel: Kernel, code: bytes, driver_cache: Handle, flags: int = 0) -> Handle:
        module_info = vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code)
        module = create(lib.vkCreateShaderModule, "VkShaderModule", self._device, module_info)
        try:
            stage = self._stage(kernel, module)  # nested by value below, so only this name keeps its strings alive
            flags |= lib.VK_PIPELINE_CREATE_DISPATCH_BASE_BIT * kernel.sliced
            info = vk.VkComputePipelineCreateInfo(flags=flags, stage=stage, layout=self.layout)
            return create(lib.vkCreateComputePipelines, "VkPipeline", self._device, driver_cache, 1, info)
        finally:
            lib.vkDestroyShaderModule(self._device, module, ffi.NULL)

    def _stage(self, kernel: Kernel, module: Handle) -> Handle:
        stage = {"stage": vk.VK_SHADER_STAGE_COMPUTE_BIT, "module": module, "pName": "main"}
        if (size := self._pinned_size(kernel)) > 1:
            stage["pNext"] = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=size)
        size, threads = self.subgroup_size(kernel), int(dict(kernel.constants).get("THREADS", 1))
        can_fill = self._description.can_pin_subgroup_size or size == self._description.unpinned_subgroup_size
        if size > 1 and can_fill and threads % size == 0:
            stage["flags"] = lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
        return vk.VkPipelineShaderStageCreateInfo(**stage)

    def _contents(self, driver_cache: Handle) -> bytes:
        size = ffi.new("size_t*")
        check(lib.vkGetPipelineCacheData(self._device, driver_cache, size, ffi.NULL))
        data = ffi.new("char[]", size[0])
        check(lib.vkGetPipelineCacheData(self._device, driver_cache, size, data))
        return bytes(ffi.buffer(data, size[0]))

    def close(self) -> None:
        self._workers.close()  # again, in case a second Ctrl-C cut that short
        while self._built:
            lib.vkDestroyPipeline(self._device, self._built.popitem()[1], ffi.NULL)
        lib.vkDestroyPipelineLayout(self._device, self.layout, ffi.NULL)
