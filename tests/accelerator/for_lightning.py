"""The simulated accelerator behind Lightning's own interface to devices."""

import torch
from lightning.pytorch.accelerators import Accelerator


class Simulated(Accelerator):
    def setup_device(self, device):
        torch.accelerator.set_device_index(device)
        # Lightning builds DDP on a CUDA stream of its own, whatever the device, and never waits for that stream.
        torch.cuda.Stream = torch.accelerator.current_stream
        torch.cuda.stream = torch.sim.stream

    def teardown(self):
        """It caches no memory that could be given back."""

    @staticmethod
    def parse_devices(devices):
        return devices

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device("sim", index) for index in range(devices)]

    @staticmethod
    def auto_device_count():
        return torch.accelerator.device_count()

    @staticmethod
    def is_available():
        return True

    @staticmethod
    def name():
        return "sim"
