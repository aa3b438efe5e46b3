"""Asking the driver about each physical device."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from vkinfer.errors import VkinferError
from vkinfer.gpu.api import INSTALL_A_DRIVER, Handle, ffi, lib, listed, text, vk
from vkinfer.gpu.description import Description, Kind, MatrixShape
from vkinfer.gpu.instance import extension_function, instance
from vkinfer.gpu.process import claim_vulkan

_COOPMAT = "VK_KHR_cooperative_matrix"
_INT_DOT = "VK_KHR_shader_integer_dot_product"
_SIZE_CONTROL = "VK_EXT_subgroup_size_control"
_BF16 = "VK_KHR_shader_bfloat16"
_BUDGET = "VK_EXT_memory_budget"
_STATISTICS = "VK_KHR_pipeline_executable_properties"
_WANTED = (_COOPMAT, _INT_DOT, _SIZE_CONTROL, _BF16, _BUDGET, _STATISTICS, "VK_KHR_portability_subset")

_starting = threading.Lock()  # or two threads would each make an instance


def _bf16_features() -> Handle:
    """`VkPhysicalDeviceShaderBfloat16FeaturesKHR`, which is newer than the `vulkan` package."""
    size = 2 * ffi.sizeof("void*") + 4 * 4
    words = ffi.new("uint32_t[]", size // 4)
    words[0] = 1000141000
    return words


_BF16_TYPE, _BF16_MATRICES = 4, 6  # the words of that structure that hold its two flags
_BF16_COMPONENT = 1000141000


def _link(*structures: Handle) -> None:
    """Chain structures through `pNext`. The caller keeps them alive."""
    headers = [
        ffi.cast("VkBaseOutStructure*", s if ffi.typeof(s).kind == "array" else ffi.addressof(s)) for s in structures
    ]
    for header, following in zip(headers, [*headers[1:], ffi.NULL], strict=True):
        header.pNext = following


def choose_queue_family(families: Sequence[Handle]) -> int:
    """Chooses a queue family: one without graphics if there is one, so that the desktop doesn't wait behind our work.

    NVIDIA's driver gives each process a slice of time whatever its queue, but switches to such a queue sooner.
    """
    computing = [index for index, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
    apart = [
        index
        for index in computing
        if not families[index].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT and families[index].timestampValidBits
    ]
    return (apart or computing)[0]


def _subnormal_widths(properties: Handle) -> tuple[int, ...]:
    """The widths of float to name, to have the driver keep subnormal halves.

    Some devices have one mode for several widths. Floats of 32 bits are left alone, since that may slow them.
    """
    if properties.shaderDenormPreserveFloat16:
        if properties.denormBehaviorIndependence == vk.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL:
            return (16,)
        if properties.denormBehaviorIndependence == vk.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY:
            return (16, 64) if properties.shaderDenormPreserveFloat64 else (16,)
    return ()


class PhysicalDevice:
    """One entry of the loader's list: its `description`, and what creating a logical device from it takes."""

    def __init__(self, handle: Handle, index: int) -> None:
        self.handle = handle
        offered = listed(lib.vkEnumerateDeviceExtensionProperties, "VkExtensionProperties", handle, ffi.NULL)
        self._offered = {text(extension.extensionName) for extension in offered}
        self.extensions = [name for name in _WANTED if name in self._offered]
        self.memory = ffi.new("VkPhysicalDeviceMemoryProperties*")
        lib.vkGetPhysicalDeviceMemoryProperties(handle, self.memory)
        families = listed(lib.vkGetPhysicalDeviceQueueFamilyProperties, "VkQueueFamilyProperties", handle)
        self.description = self._describe(index)
        self.queue_family = choose_queue_family(families)

    def available_memory(self) -> tuple[int, int]:
        """Bytes that this process may still allocate, as far as the driver knows: in its own heaps, and in others."""
        sizes = [self.memory.memoryHeaps[i].size for i in range(self.memory.memoryHeapCount)]
        if _BUDGET in self._offered:
            budget = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
            self._query(lib.vkGetPhysicalDeviceMemoryProperties2, vk.VkPhysicalDeviceMemoryProperties2(), {}, budget)
            sizes = [max(0, budget.heapBudget[i] - budget.heapUsage[i]) for i in range(len(sizes))]
        own = sum(sizes[i] for i in self._heaps(self.description.kind))
        return own, sum(sizes) - own

    def _heaps(self, kind: Kind) -> list[int]:
        """A discrete GPU's own heaps; on any other, every heap is the same RAM and as good."""
        heaps = range(self.memory.memoryHeapCount)
        own = [i for i in heaps if self.memory.memoryHeaps[i].flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT]
        return own if kind == Kind.DISCRETE else list(heaps)

    def _query(self, function: Handle, head: Handle, optional: dict[str, Handle], *core: Handle) -> list[Handle]:
        """Fill a chain of structures. Those whose extension is absent are left out, and so stay zero."""
        chain = [head, *core, *(structure for name, structure in optional.items() if name in self._offered)]
        _link(*chain)
        function(self.handle, ffi.addressof(head))
        return chain

    def _describe(self, index: int) -> Description:
        everything = vk.VkPhysicalDeviceProperties2()
        basic = everything.properties
        lib.vkGetPhysicalDeviceProperties(self.handle, ffi.addressof(basic))
        name, kind = text(basic.deviceName), Kind(basic.deviceType)
        api_version = (vk.VK_VERSION_MAJOR(basic.apiVersion), vk.VK_VERSION_MINOR(basic.apiVersion))
        if api_version < (1, 2):
            return Description(name, basic.vendorID, 0, kind, index, api_version=api_version)

        v11, v12 = vk.VkPhysicalDeviceVulkan11Properties(), vk.VkPhysicalDeviceVulkan12Properties()
        sizes = vk.VkPhysicalDeviceSubgroupSizeControlProperties()
        dot = vk.VkPhysicalDeviceShaderIntegerDotProductProperties()
        nvidia = vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV()
        amd, amd2 = vk.VkPhysicalDeviceShaderCorePropertiesAMD(), vk.VkPhysicalDeviceShaderCoreProperties2AMD()
        optional = {
            _SIZE_CONTROL: sizes,
            _INT_DOT: dot,
            "VK_NV_shader_sm_builtins": nvidia,
            "VK_AMD_shader_core_properties": amd,
            "VK_AMD_shader_core_properties2": amd2,
        }
        self._query(lib.vkGetPhysicalDeviceProperties2, everything, optional, v11, v12)

        features = vk.VkPhysicalDeviceFeatures2()
        has11, has12 = vk.VkPhysicalDeviceVulkan11Features(), vk.VkPhysicalDeviceVulkan12Features()
        has_sizes = vk.VkPhysicalDeviceSubgroupSizeControlFeatures()
        has_dot = vk.VkPhysicalDeviceShaderIntegerDotProductFeatures()
        has_coopmat, has_bf16 = vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(), _bf16_features()
        optional = {_SIZE_CONTROL: has_sizes, _INT_DOT: has_dot, _COOPMAT: has_coopmat, _BF16: has_bf16}
        optional[_STATISTICS] = has_statistics = vk.VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR()
        self.features = self._query(lib.vkGetPhysicalDeviceFeatures2, features, optional, has11, has12)
        """The chain that enables what the device has, but for bounds checks, which cost time."""
        features.features.robustBufferAccess = has_coopmat.cooperativeMatrixRobustBufferAccess = False
        has12.bufferDeviceAddressCaptureReplay = has12.bufferDeviceAddressMultiDevice = False

        compute, has_matrices = (
            vk.VK_SHADER_STAGE_COMPUTE_BIT,
            has_coopmat.cooperativeMatrix and has12.vulkanMemoryModel,
        )
        has_bf16_matrices = has_matrices and has_bf16[_BF16_TYPE] and has_bf16[_BF16_MATRICES]
        int8 = vk.VK_COMPONENT_TYPE_SINT8_KHR, vk.VK_COMPONENT_TYPE_SINT32_KHR
        return Description(
            name=name,
            vendor=basic.vendorID,
            driver=v12.driverID,
            kind=kind,
            index=index,
            device_id=basic.deviceID,
            uuid=bytes(v11.deviceUUID),
            driver_name=f"{text(v12.driverName)} {text(v12.driverInfo)}",
            driver_version=basic.driverVersion,
            api_version=api_version,
            device_addresses=bool(has12.bufferDeviceAddress),
            memory_model=bool(has12.vulkanMemoryModel),
            memory=sum(self.memory.memoryHeaps[i].size for i in self._heaps(kind)),
            max_allocation=v11.maxMemoryAllocationSize,
            shared_memory=basic.limits.maxComputeSharedMemorySize,
            max_threads=min(basic.limits.maxComputeWorkGroupInvocations, basic.limits.maxComputeWorkGroupSize[0]),
            timestamp_nanoseconds=basic.limits.timestampPeriod,
            tells_statistics=bool(has_statistics.pipelineExecutableInfo),
            most_subgroups=sizes.maxComputeWorkgroupSubgroups,
            subgroup_range=(sizes.minSubgroupSize or v11.subgroupSize, sizes.maxSubgroupSize or v11.subgroupSize),
            can_pin_subgroup_size=bool(
                has_sizes.subgroupSizeControl
                and has_sizes.computeFullSubgroups
                and sizes.requiredSubgroupSizeStages & compute
            ),
            unpinned_subgroup_size=v11.subgroupSize if has_sizes.computeFullSubgroups else 0,
            subgroup_shuffles=bool(
                v11.subgroupSupportedStages & compute
                and v11.subgroupSupportedOperations & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
            ),
            fp16=bool(has12.shaderFloat16 and has12.shaderSubgroupExtendedTypes and has11.storageBuffer16BitAccess),
            subnormal_widths=_subnormal_widths(v12),
            int_dot=bool(has_dot.shaderIntegerDotProduct),
            int_dot_accelerated=bool(dot.integerDotProduct4x8BitPackedSignedAccelerated),
            mixed_dot_accelerated=bool(dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated),
            matrix_shapes=self._matrix_shapes(vk.VK_COMPONENT_TYPE_FLOAT16_KHR) if has_matrices else (),
            bf16_shapes=self._matrix_shapes(_BF16_COMPONENT) if has_bf16_matrices else (),
            int8_shapes=self._matrix_shapes(*int8) if has_matrices and has12.shaderInt8 else (),
            cores=(os.cpu_count() or 1) if kind == Kind.CPU else nvidia.shaderSMCount or amd2.activeComputeUnitCount,
            warps_per_core=nvidia.shaderWarpsPerSM,
            wavefronts_per_simd=amd.wavefrontsPerSimd,
        )

    def _matrix_shapes(self, narrow: int, wide: int = vk.VK_COMPONENT_TYPE_FLOAT32_KHR) -> tuple[MatrixShape, ...]:
        offers = listed(
            extension_function(instance(), "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"),
            "VkCooperativeMatrixPropertiesKHR",
            self.handle,
            structure_type=vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR,
        )
        return tuple(
            MatrixShape(o.MSize, o.NSize, o.KSize)
            for o in offers
            if (o.AType, o.BType, o.CType, o.ResultType, o.scope)
            == (narrow, narrow, wide, wide, vk.VK_SCOPE_SUBGROUP_KHR)
        )


def physical_devices() -> tuple[PhysicalDevice, ...]:
    """The loader's list. The first call starts Vulkan."""
    claim_vulkan()
    with _starting:
        return _physical_devices()


def start_vulkan_early() -> None:
    """Starts Vulkan in a thread, since a driver may take longer to load than all our imports do.

    A failure is left for `physical_devices` to meet again.
    """

    def start() -> None:
        with suppress(VkinferError):
            physical_devices()

    threading.Thread(target=start, name="starting Vulkan").start()


@cache
def _physical_devices() -> tuple[PhysicalDevice, ...]:
    handles = listed(lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", instance())
    if not len(handles):
        raise VkinferError(f"Vulkan lists no device. {INSTALL_A_DRIVER}")
    return tuple(PhysicalDevice(handle, index) for index, handle in enumerate(handles))
