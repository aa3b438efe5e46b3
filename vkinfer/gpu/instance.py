"""The process's Vulkan instance, with the validation layer where `VKINFER_VALIDATE` asks for it."""

import os
import sys
from functools import cache

from vkinfer.errors import VkinferError
from vkinfer.gpu.api import Handle, check, create, ffi, lib, listed, text, vk

_VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
_PORTABILITY = "VK_KHR_portability_enumeration"  # MoltenVK is listed only with it

validation_messages: list[str] = []
"""Every warning and error of the validation layer so far."""


@cache
def instance() -> Handle:
    offered = listed(lib.vkEnumerateInstanceExtensionProperties, "VkExtensionProperties", ffi.NULL)
    extensions = [_PORTABILITY] if any(text(e.extensionName) == _PORTABILITY for e in offered) else []
    flags = vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if extensions else 0
    layers, checks = [], None
    if os.environ.get("VKINFER_VALIDATE"):
        installed = listed(lib.vkEnumerateInstanceLayerProperties, "VkLayerProperties")
        if not any(text(layer.layerName) == _VALIDATION_LAYER for layer in installed):
            raise VkinferError("VKINFER_VALIDATE is set, but the Khronos validation layer is not installed.")
        layers = [_VALIDATION_LAYER]
        extensions += ["VK_EXT_debug_utils", "VK_EXT_validation_features"]
        checks = vk.VkValidationFeaturesEXT(
            pEnabledValidationFeatures=[vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT]
        )
    application = vk.VkApplicationInfo(pApplicationName="vkinfer", apiVersion=vk.VK_MAKE_VERSION(1, 3, 0))
    info = vk.VkInstanceCreateInfo(
        pNext=checks,
        flags=flags,
        pApplicationInfo=application,
        ppEnabledLayerNames=layers,
        ppEnabledExtensionNames=extensions,
    )
    handle = create(lib.vkCreateInstance, "VkInstance", info)
    if layers:
        _listen(handle)
    return handle


def extension_function(handle: Handle, name: str) -> Handle:
    return ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(handle, name.encode()))


def _record(severity: int, kinds: int, data: Handle, user: Handle) -> int:
    validation_messages.append(text(data.pMessage))
    print(validation_messages[-1], file=sys.stderr)
    return 0


@cache
def _callback() -> Handle:
    return ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", _record)


def _listen(handle: Handle) -> None:
    info = vk.VkDebugUtilsMessengerCreateInfoEXT(
        messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
    )
    info.pfnUserCallback = _callback()
    create_messenger = extension_function(handle, "vkCreateDebugUtilsMessengerEXT")
    check(create_messenger(handle, ffi.addressof(info), ffi.NULL, ffi.new("VkDebugUtilsMessengerEXT*")))
