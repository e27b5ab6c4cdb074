"""Checks of the driver's registry keys, which P2PDMA needs and which can stop a GPU from starting."""

from ntx_gds.sizes import format_size
from ntx_gds.system.doctor.check_gpu import bar1_too_small
from ntx_gds.system.doctor.facts import Facts, Gpu, version_numbers
from ntx_gds.system.doctor.finding import NO_DRIVER, Finding

APPLY_CONFIG = "Run `ntx-gds patch apply p2pdma-config`, then reboot."
_STATIC_BAR1 = "RMForceStaticBar1"
_AUTO = 2
_AUTO_BY_DEFAULT = (580,)
_HOPPER = 9
_REMOVE = (
    f"Run `ntx-gds patch revert p2pdma-config`, or remove {_STATIC_BAR1} from /etc/modprobe.d and rebuild the"
    " initramfs. Only then reboot."
)


def _parse(setting: str | None) -> dict[str, int]:
    keys = {}
    for pair in (setting or "").split(";"):
        name, _, value = pair.lower().partition("=")
        try:
            keys[name.strip()] = int(value, 16 if "x" in value else 10)
        except ValueError:
            continue
    return keys


def _next_boot(facts: Facts) -> dict[str, int] | None:
    """The last setting replaces the earlier ones. A container's modprobe.d says nothing about its host."""
    settings = facts.driver.configured_keys
    return None if settings is None or facts.host.container else _parse(settings[-1] if settings else "")


def _missing(facts: Facts, keys: dict[str, int]) -> list[str]:
    wanted = {_STATIC_BAR1: 1, "RmForceDisableIomapWC": 1}
    if facts.gpu and (facts.gpu.compute_major or _HOPPER) < _HOPPER:
        wanted["ForceP2P"] = 0
    return [f"{name}={value}" for name, value in wanted.items() if keys.get(name.lower()) != value]


def config_fix(facts: Facts) -> str:
    if any(map(bar1_too_small, facts.gpus)):
        return f"First enlarge BAR1 on every GPU: {_STATIC_BAR1}=1 stops a GPU whose BAR1 is smaller than its VRAM."
    return APPLY_CONFIG


def live_keys(facts: Facts) -> Finding:
    if facts.driver.live_keys is None:
        return Finding("unknown", "/proc/driver/nvidia/params is unreadable.") if facts.driver.version else NO_DRIVER
    live, configured = _parse(facts.driver.live_keys), _next_boot(facts)
    missing = _missing(facts, live)
    if not missing:
        return Finding("pass", "The loaded driver has the keys for P2PDMA.")
    detail = f"The loaded driver lacks {', '.join(missing)}."
    default = _AUTO if version_numbers(facts.driver.version) >= _AUTO_BY_DEFAULT else None
    if missing == [f"{_STATIC_BAR1}=1"] and live.get(_STATIC_BAR1.lower(), default) == _AUTO:
        return Finding("warn", f"{detail} Its automatic mode may do if BAR1 has room to spare.", config_fix(facts))
    if configured is not None and not _missing(facts, configured) and not any(map(bar1_too_small, facts.gpus)):
        return Finding("fail", f"{detail} They are configured.", "Rebuild the initramfs, then reboot.")
    return Finding("fail", detail, config_fix(facts))


def configured_keys(facts: Facts) -> Finding:
    if facts.host.container:
        return Finding("skip", "A container cannot see its host's modprobe.d.")
    if facts.driver.version is None:
        return NO_DRIVER
    if facts.driver.configured_keys is None or facts.driver.live_keys is None:
        return Finding("unknown", "modprobe.d or the driver's parameters are unreadable.")
    configured = _next_boot(facts) or {}
    if any(_parse(setting).keys() - configured.keys() for setting in facts.driver.configured_keys):
        return Finding("warn", "The last NVreg_RegistryDwords setting drops earlier keys.", "Merge them into one.")
    if configured != _parse(facts.driver.live_keys):
        detail = "The configured keys differ from the loaded driver's: a reboot is pending."
        return Finding("warn", detail, "Check static-bar1, rebuild the initramfs, then reboot.")
    return Finding("pass", "The loaded driver has the configured keys.")


def static_bar1(facts: Facts) -> Finding:
    live, configured = _parse(facts.driver.live_keys), _next_boot(facts) or {}
    if 1 not in (live.get(_STATIC_BAR1.lower()), configured.get(_STATIC_BAR1.lower())):
        return Finding("skip", f"No {_STATIC_BAR1}=1 was found.")
    if small := [gpu for gpu in facts.gpus if bar1_too_small(gpu)]:
        detail = f"With {_STATIC_BAR1}=1 a GPU does not start if its BAR1 is smaller than its VRAM: {_list(small)}."
        return Finding("fail", detail, _REMOVE)
    silent = [gpu for gpu in facts.gpus if gpu.vram_bytes is None or gpu.bar1_bytes is None]
    if facts.gpus and not silent:
        return Finding("pass", f"{_STATIC_BAR1}=1 is safe: every GPU's BAR1 covers its VRAM.")
    # A GPU that failed to start is on the bus, but NVML cannot see it. Nor can it see one withheld from a container.
    hidden = facts.driver.nvml == "missing" or facts.host.container or facts.io_path != "none"
    if silent and live.get(_STATIC_BAR1.lower()) == 1 and not hidden:
        detail = f"{_STATIC_BAR1}=1 is set and a GPU did not start, as happens when BAR1 is smaller than VRAM"
        return Finding("fail", f"{detail}: {_list(silent)}. Look for RmInitAdapter in `dmesg`.", _REMOVE)
    detail = f"{_STATIC_BAR1}=1 is set, but not every GPU's BAR1 and VRAM are readable."
    return Finding("unknown", detail, f"If a GPU is missing from nvidia-smi, the key may have stopped it. {_REMOVE}")


def _list(gpus: list[Gpu]) -> str:
    return ", ".join(f"{gpu.address} (BAR1 {format_size(gpu.bar1_bytes) if gpu.bar1_bytes else '?'})" for gpu in gpus)
