"""A logical device with its one queue."""

import time
from collections.abc import Sequence
from contextlib import suppress

from vkinfer.errors import DeviceLost, VkinferError
from vkinfer.gpu.api import Handle, check, create, ffi, lib, vk
from vkinfer.gpu.capabilities import Capabilities, configured_capabilities
from vkinfer.gpu.description import Description
from vkinfer.gpu.physical import physical_devices
from vkinfer.gpu.pipelines import Pipelines
from vkinfer.gpu.process import claim_vulkan, forked
from vkinfer.gpu.ranking import choose, choose_several

DEADLINE_SECONDS = 60
"""How long the queue may stand still before the device counts as lost. A submission should take under a second."""

_PARTING_SECONDS = 3  # the same after Ctrl-C, when the wait is only for cleaning up
_POLL_SECONDS = 0.1  # waits return to Python this often, so that Ctrl-C is answered
_SPIN_SECONDS = 0.005  # a sleeping thread wakes about 0.15 ms late, which matters little after a longer wait
_CPU_PATIENCE = 20  # a driver that runs on the CPU gets this many times as long while it is seen to compute


def find_device(wanted: int | str | None) -> Description:
    return choose([physical.description for physical in physical_devices()], wanted)


def find_devices(wanted: int | str | None) -> list[Description]:
    """The devices that a list such as "0,1" names, or else the one that `find_device` gives."""
    return choose_several([physical.description for physical in physical_devices()], wanted)


class Device:
    """An open GPU, with the queue that all work goes through.

    Submissions are numbered by a timeline semaphore: `submit` returns the number, and `wait` takes it.

    It serves one thread at a time. It refuses to build the kernels in `wrong`, which is that of `Findings`.
    """

    def __init__(
        self,
        wanted: int | str | None = None,
        capabilities: Capabilities | None = None,
        wrong: dict[str, str] | None = None,
    ) -> None:
        self.description = find_device(wanted)
        self.capabilities = capabilities or configured_capabilities(self.description)
        self.physical = physical_devices()[self.description.index]

        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self.physical.queue_family, pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(
            pNext=self.physical.features[0], pQueueCreateInfos=[queue], ppEnabledExtensionNames=self.physical.extensions
        )
        self.handle = create(lib.vkCreateDevice, "VkDevice", self.physical.handle, info)
        self._queue = vk.vkGetDeviceQueue(self.handle, self.physical.queue_family, 0)
        pool = vk.VkCommandPoolCreateInfo(queueFamilyIndex=self.physical.queue_family)
        self.command_pool = create(lib.vkCreateCommandPool, "VkCommandPool", self.handle, pool)
        self.pipelines = Pipelines(self.handle, self.description, self.capabilities, wrong or {})

        timeline = vk.VkSemaphoreCreateInfo(
            pNext=vk.VkSemaphoreTypeCreateInfo(semaphoreType=vk.VK_SEMAPHORE_TYPE_TIMELINE)
        )
        self._timeline = ffi.new(
            "VkSemaphore[1]", [create(lib.vkCreateSemaphore, "VkSemaphore", self.handle, timeline)]
        )
        self._numbered = self._submitted = self._finished = 0
        self.polling = False
        """Whether a wait keeps a core busy at first, so as to end at once."""
        self._loss: str | None = None
        self._hung = self._interrupted = self._closed = False

        # A token costs one submit and one wait, so their structures are built once.
        self._value, self._commands = ffi.new("uint64_t[1]"), ffi.new("VkCommandBuffer[4]")
        signal = vk.VkTimelineSemaphoreSubmitInfo(pSignalSemaphoreValues=self._value)
        self._submit = vk.VkSubmitInfo(pNext=signal, pCommandBuffers=self._commands, pSignalSemaphores=self._timeline)
        self._wait = vk.VkSemaphoreWaitInfo(pSemaphores=self._timeline, pValues=self._value)

    @property
    def abandoned(self) -> bool:
        """Whether nothing of it may be destroyed: work that hangs may still use it, or it is a parent process's."""
        return self._hung or forked()

    def require_usable(self) -> None:
        """Raise if the device has been lost, or belongs to a parent process."""
        claim_vulkan()
        if self._loss:
            raise DeviceLost(self._loss)

    def submit(self, command_buffers: Sequence[Handle]) -> int:
        """Queue each command buffer as a submission of its own, and return the number of the last."""
        for commands in command_buffers:
            self.submit_together([commands])
        return self._submitted

    def submit_together(self, command_buffers: Sequence[Handle]) -> int:
        """Queue a few command buffers as one submission, and return its number."""
        self.require_usable()
        self._interrupted = False
        self._queue_next(command_buffers)
        if not self.capabilities.overlapping_submissions:
            self.wait(self._submitted)
        return self._submitted

    def wait(self, submission: int) -> None:
        """Return once that submission has finished. Raises `DeviceLost` if the queue stands still for too long."""
        if not (self.polling and self.has_finished(submission, _SPIN_SECONDS)):
            self._wait_for(submission, DEADLINE_SECONDS)

    def has_finished(self, submission: int, within: float = 0) -> bool:
        """Whether that submission finishes within so many seconds, for which it asks again and again."""
        self.require_usable()
        self._value[0], info, end = submission, ffi.addressof(self._wait), time.perf_counter() + within
        while result := lib.vkWaitSemaphores(self.handle, info, 0):
            if result < 0 or time.perf_counter() >= end:
                self._check(result)
                return False
        self._finished = max(self._finished, submission)
        return True

    def finish(self) -> None:
        """Wait for the queue without raising, even on a lost device: the step before anything is destroyed."""
        if self._finished == self._numbered:
            return
        with suppress(VkinferError):
            if self._submitted < self._numbered:  # the last may or may not have reached the queue
                self.require_usable()
                self._queue_next([])
        with suppress(VkinferError):
            self._wait_for(self._submitted, _PARTING_SECONDS if self._interrupted else DEADLINE_SECONDS)
        if self._loss and not self.abandoned:
            lib.vkDeviceWaitIdle(self.handle)  # some work may outlive the loss, but Vulkan promises that this returns

    def close(self) -> None:
        """Destroys the device. Closing twice is harmless."""
        if self._closed:
            return
        self._closed = True
        self.finish()
        if self.abandoned:
            return
        self.pipelines.close()
        lib.vkDestroySemaphore(self.handle, self._timeline[0], ffi.NULL)
        lib.vkDestroyCommandPool(self.handle, self.command_pool, ffi.NULL)
        lib.vkDestroyDevice(self.handle, ffi.NULL)

    def _queue_next(self, command_buffers: Sequence[Handle]) -> None:
        self._numbered += 1  # first, since Ctrl-C may make it skip a number but must not make it repeat one
        self._value[0], self._commands[0 : len(command_buffers)] = self._numbered, command_buffers
        self._submit.commandBufferCount = len(command_buffers)
        self._check(lib.vkQueueSubmit(self._queue, 1, ffi.addressof(self._submit), ffi.NULL))
        self._submitted = self._numbered

    def _wait_for(self, submission: int, deadline: float) -> None:
        """Waits for a submission, up to a deadline.

        Time is counted in polls rather than read from a clock, so that a suspended process doesn't run out of it.
        """
        self.require_usable()
        self._interrupted, stalled, reached = True, 0.0, ffi.new("uint64_t*")
        self._value[0], cpu_time = submission, time.process_time()
        while result := lib.vkWaitSemaphores(self.handle, ffi.addressof(self._wait), int(_POLL_SECONDS * 1e9)):
            self._check(result)
            self._check(lib.vkGetSemaphoreCounterValue(self.handle, self._timeline[0], reached))
            if self._finished < reached[0] < submission:
                self._finished, stalled = reached[0], 0.0
            cpu_time, before = time.process_time(), cpu_time
            computing = self.capabilities.cpu and cpu_time - before > _POLL_SECONDS / 50
            stalled += _POLL_SECONDS / (_CPU_PATIENCE if computing else 1)
            if stalled > deadline:
                self._hung = True
                self._loss = "The GPU was lost: it has stopped answering. Load the model again, or run `vkinfer check`."
                raise DeviceLost(self._loss)
        self._finished, self._interrupted = max(self._finished, submission), False

    def _check(self, result: int) -> None:
        try:
            check(result)
        except DeviceLost as error:
            self._loss = str(error)
            raise
