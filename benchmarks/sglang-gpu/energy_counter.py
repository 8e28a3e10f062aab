"""Print the time and NVML's energy counter in joules, to check treeplay's figure against."""

import time

import pynvml

pynvml.nvmlInit()
gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
while True:
    joules = pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000
    print(f"{time.time():.3f},{joules:.3f}", flush=True)
    time.sleep(0.1)
