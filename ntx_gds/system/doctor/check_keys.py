"""Checks the driver's registry keys, which P2PDMA needs and which can stop a GPU from starting."""

from ntx_gds.sizes import format_size
from ntx_gds.system.doctor.check_gpu import bar1_too_small
from ntx_gds.system.doctor.facts import Facts, Gpu, version_numbers
from ntx_gds.system.doctor.finding import NO_DRIVER, Finding

_STATIC_BAR1 = "RMForceStaticBar1"
_STATIC_BAR1_ON = 1
_STATIC_BAR1_AUTO = 2
_MIN_DRIVER_WITH_AUTO_DEFAULT = (580,)
_HOPPER_COMPUTE_MAJOR = 9
_REMOVE_STATIC_BAR1 = (
    f"Run `ntx-gds patch revert p2pdma-config`, or remove {_STATIC_BAR1} from /etc/modprobe.d "
    "and rebuild the initramfs. Only then reboot."
)


def config_fix(facts: Facts) -> str:
    """Returns the advice for a missing P2PDMA setting. Following it never stops a GPU."""
    if _any_bar1_too_small(facts):
        return (
            f"First enlarge BAR1 on every GPU: {_STATIC_BAR1}=1 stops a GPU "
            "whose BAR1 is smaller than its VRAM."
        )
    return "Run `ntx-gds patch apply p2pdma-config`, then reboot."


def live_keys(facts: Facts) -> Finding:
    """Checks that the loaded driver has the keys that P2PDMA needs."""
    if facts.driver.live_keys is None:
        if not facts.driver.version:
            return NO_DRIVER
        return Finding("unknown", "/proc/driver/nvidia/params is unreadable.")
    live = _parse_keys(facts.driver.live_keys)
    missing = _missing_keys(facts, live)
    if not missing:
        return Finding("pass", "The loaded driver has the keys for P2PDMA.")

    detail = f"The loaded driver lacks {', '.join(missing)}."
    if missing == [f"{_STATIC_BAR1}=1"] and _static_bar1_is_auto(facts, live):
        detail += " Its automatic mode may do if BAR1 has room to spare."
        return Finding("warn", detail, config_fix(facts))
    configured = _keys_at_next_boot(facts)
    if not _missing_keys(facts, configured) and not _any_bar1_too_small(facts):
        detail += " They are configured."
        return Finding("fail", detail, "Rebuild the initramfs, then reboot.")
    return Finding("fail", detail, config_fix(facts))


def configured_keys(facts: Facts) -> Finding:
    """Checks that the keys in modprobe.d all count, and are those of the loaded driver."""
    if facts.host.container:
        return Finding("skip", "A container cannot see its host's modprobe.d.")
    if facts.driver.version is None:
        return NO_DRIVER
    if facts.driver.configured_keys is None or facts.driver.live_keys is None:
        return Finding("unknown", "modprobe.d or the driver's parameters are unreadable.")
    configured = _keys_at_next_boot(facts)
    for setting in facts.driver.configured_keys:
        dropped = _parse_keys(setting).keys() - configured.keys()
        if dropped:
            detail = "The last NVreg_RegistryDwords setting drops earlier keys."
            return Finding("warn", detail, "Merge them into one.")
    if configured != _parse_keys(facts.driver.live_keys):
        detail = "The configured keys differ from the loaded driver's: a reboot is pending."
        return Finding("warn", detail, "Check static-bar1, rebuild the initramfs, then reboot.")
    return Finding("pass", "The loaded driver has the configured keys.")


def static_bar1(facts: Facts) -> Finding:
    """Checks that a forced static BAR1 stops no GPU from starting, now or at the next boot."""
    is_live = _forces_static_bar1(_parse_keys(facts.driver.live_keys))
    is_configured = _forces_static_bar1(_keys_at_next_boot(facts))
    if not is_live and not is_configured:
        return Finding("skip", f"No {_STATIC_BAR1}=1 was found.")

    too_small = [gpu for gpu in facts.gpus if bar1_too_small(gpu)]
    if too_small:
        detail = (
            f"With {_STATIC_BAR1}=1 a GPU does not start if its BAR1 is smaller than its VRAM: "
            f"{_describe_gpus(too_small)}."
        )
        return Finding("fail", detail, _REMOVE_STATIC_BAR1)
    unreadable = [gpu for gpu in facts.gpus if gpu.vram_bytes is None or gpu.bar1_bytes is None]
    if facts.gpus and not unreadable:
        return Finding("pass", f"{_STATIC_BAR1}=1 is safe: every GPU's BAR1 covers its VRAM.")

    # A GPU that failed to start is on the bus, but NVML cannot see it. That proves nothing without
    # NVML, in a container, from which a GPU can be withheld, or if a read into VRAM worked.
    has_other_cause = (
        facts.driver.nvml == "missing" or facts.host.container or facts.io_path != "none"
    )
    if unreadable and is_live and not has_other_cause:
        detail = (
            f"{_STATIC_BAR1}=1 is set and a GPU did not start, as happens when BAR1 is smaller "
            f"than VRAM: {_describe_gpus(unreadable)}. Look for RmInitAdapter in `dmesg`."
        )
        return Finding("fail", detail, _REMOVE_STATIC_BAR1)
    detail = f"{_STATIC_BAR1}=1 is set, but not every GPU's BAR1 and VRAM are readable."
    fix = f"If a GPU is missing from nvidia-smi, the key may have stopped it. {_REMOVE_STATIC_BAR1}"
    return Finding("unknown", detail, fix)


def _parse_keys(setting: str | None) -> dict[str, int]:
    """Parses `Key=1;Other=0x2` into values by lower-case name, and skips what is malformed."""
    keys = {}
    for pair in (setting or "").split(";"):
        name, _, value = pair.lower().partition("=")
        base = 16 if "x" in value else 10
        try:
            keys[name.strip()] = int(value, base)
        except ValueError:
            continue
    return keys


def _keys_at_next_boot(facts: Facts) -> dict[str, int]:
    """Returns the keys of the last setting, which replaces all earlier ones.

    A container has none, because its modprobe.d says nothing about its host.
    """
    settings = facts.driver.configured_keys
    if not settings or facts.host.container:
        return {}
    return _parse_keys(settings[-1])


def _missing_keys(facts: Facts, keys: dict[str, int]) -> list[str]:
    """Lists, as `Key=value`, what P2PDMA needs on this GPU and `keys` lacks."""
    wanted = {_STATIC_BAR1: _STATIC_BAR1_ON, "RmForceDisableIomapWC": 1}
    gpu = facts.gpu
    if gpu and gpu.compute_major and gpu.compute_major < _HOPPER_COMPUTE_MAJOR:
        wanted["ForceP2P"] = 0
    return [f"{name}={value}" for name, value in wanted.items() if keys.get(name.lower()) != value]


def _forces_static_bar1(keys: dict[str, int]) -> bool:
    return keys.get(_STATIC_BAR1.lower()) == _STATIC_BAR1_ON


def _static_bar1_is_auto(facts: Facts, keys: dict[str, int]) -> bool:
    mode = keys.get(_STATIC_BAR1.lower())
    if mode is None:
        return version_numbers(facts.driver.version) >= _MIN_DRIVER_WITH_AUTO_DEFAULT
    return mode == _STATIC_BAR1_AUTO


def _any_bar1_too_small(facts: Facts) -> bool:
    return any(bar1_too_small(gpu) for gpu in facts.gpus)


def _describe_gpus(gpus: list[Gpu]) -> str:
    descriptions = []
    for gpu in gpus:
        bar1 = format_size(gpu.bar1_bytes) if gpu.bar1_bytes else "?"
        descriptions.append(f"{gpu.address} (BAR1 {bar1})")
    return ", ".join(descriptions)
