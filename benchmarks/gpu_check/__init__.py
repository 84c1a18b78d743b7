"""Checks and times ds-lowrank on this machine's GPU: `./run.sh gpu-check`.

Jobs start, compile and run concurrently, as far as their predicted GPU memory allows. During each timing every other
job is suspended, so the timed process has the GPU and the CPU to itself.
"""
