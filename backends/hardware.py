"""What the host's processor is, for the records that timings are filed under."""

import functools

import psutil


@functools.cache
def processor_name() -> str:
    """The processor's brand, and the number of its logical cores."""
    import cpuinfo  # slow to import and to ask

    info = cpuinfo.get_cpu_info()
    return f"{info.get('brand_raw', info['arch'])}, {psutil.cpu_count()} cores"
