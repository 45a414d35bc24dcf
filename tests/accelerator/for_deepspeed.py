"""The simulated accelerator behind DeepSpeed's own interface to devices."""

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.accelerator.abstract_accelerator import DeepSpeedAccelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

from tests.accelerator import device_module


class Simulated(CPU_Accelerator):
    """Streams, events and pinning as under CUDA. The operators that DeepSpeed compiles stay the CPU's."""

    Stream, Event = torch.Stream, torch.Event
    stream = staticmethod(device_module.stream)
    current_stream = staticmethod(device_module.current_stream)
    default_stream = staticmethod(device_module.default_stream)
    synchronize = staticmethod(device_module.synchronize)
    device = staticmethod(device_module.device)
    set_device = staticmethod(device_module.set_device)
    current_device = staticmethod(device_module.current_device)
    device_count = staticmethod(device_module.device_count)
    pin_memory = DeepSpeedAccelerator.pin_memory
    _torch_pin_memory = DeepSpeedAccelerator._torch_pin_memory
    _torch_empty_pinned = DeepSpeedAccelerator._torch_empty_pinned
    _torch_pins_host_memory = True

    def is_synchronized_device(self):
        return False

    def use_host_timers(self):
        return True

    def device_name(self, device_index=None):
        return "sim" if device_index is None else f"sim:{device_index}"

    def current_device_name(self):
        return self.device_name(self.current_device())

    def on_accelerator(self, tensor):
        return tensor.device.type == "sim"


def install():
    # In place, because DeepSpeed's modules have already taken references to the accelerator.
    accelerator = get_accelerator()
    accelerator.__class__, accelerator._name = Simulated, "sim"
