"""The errors that vkq raises. Each message names the cause and, where there is one, the cure."""

# Fewer --bits is no general cure: a file that is quantized already does not survive it.
LESS_MEMORY = "try a shorter --context, --kv-bits 8, or a smaller file of the model"
AFTER_FORK = 'load in each process, and start those with multiprocessing\'s "spawn"'


class Error(Exception):
    """Base of every error that vkq raises."""


class InputError(Error, ValueError):
    """An argument that vkq cannot use."""


class ContextError(InputError):
    """A context longer than the model's own."""

    def __init__(self, context: int, most: int) -> None:
        super().__init__(
            f"a context of {context} is more than this model's {most}: use {most} or less"
        )
        self.most = most


class ModelError(Error):
    """A model that cannot be found, read or run."""


class DeviceError(Error):
    """A backend or device that is missing, or that failed."""


class DeviceLostError(DeviceError):
    """The driver reset the device. What was on it is gone, but it can be opened again."""


class DeviceTimeoutError(DeviceError):
    """The device stopped answering. It is given no more work."""


class DeviceMemoryError(DeviceError):
    """Too little memory, whether foreseen or reported by the driver."""


class DeviceLimitError(DeviceError):
    """A kernel or a dispatch that is beyond the limits of the device or of its profile."""


class UnsupportedOpError(DeviceError):
    """An op that a backend, or the reference, has no entry for."""


class KernelError(DeviceError):
    """A kernel that the driver cannot build, or that gives wrong results."""

    def __init__(self, kernel: str, driver: str, fault: str) -> None:
        super().__init__(
            f"{kernel} {fault} on {driver}: update the driver, or use --backend numpy. "
            "`vkq devices --check` prints a report"
        )
        self.kernel, self.fault = kernel, fault
