"""The running job: device, process group and random streams."""
