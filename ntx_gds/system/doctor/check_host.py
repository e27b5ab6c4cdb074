"""Checks of the surroundings: platform, packages, and cuFile's settings and tools."""

from ntx_gds.system.doctor.check_gpu import cuda_ran
from ntx_gds.system.doctor.facts import Facts
from ntx_gds.system.doctor.finding import Finding

_NEEDED = {"CuPy": "cupy", "KvikIO": "kvikio", "cuda-python": "cuda-"}  # by the start of the distribution's name
_TRUE = ("1", "true", "on", "yes")
_LOG_MEANINGS = {
    "bar1": "a registration exceeded what was left of BAR1 (register smaller buffers, or enlarge BAR1)",
    "invalid-value": "CUDA_ERROR_INVALID_VALUE, which suggests the UVM refcount bug (see uvm-refcount)",
    "801": "error 801, which proves nothing alone (P2PDMA is off, keys are missing, or BAR1 is small)",
}


def is_set(facts: Facts, variable: str) -> bool:
    return facts.host.environment.get(variable, "").lower() in _TRUE


def packages(facts: Facts) -> Finding:
    installed = facts.host.packages
    extra = "cu12" if (facts.driver.cuda_version or 13000) < 13000 else "cu13"
    fix = f"In the ntx-gds checkout, run `pip install '.[{extra}]'`."
    missing = [label for label, start in _NEEDED.items() if not any(name.startswith(start) for name in installed)]
    if missing:
        return Finding("warn" if cuda_ran(facts) else "fail", f"Not installed: {', '.join(missing)}.", fix)
    if sum(name.startswith("cupy") for name in installed) > 1:
        return Finding("warn", "Several builds of CuPy overwrite each other.", f"Uninstall them all. {fix}")
    if extra == "cu12" and any(name.endswith(("cu13", "cuda13x")) for name in installed):
        return Finding("warn" if cuda_ran(facts) else "fail", "The packages need CUDA 13; the driver is older.", fix)
    if "nvidia-ml-py" not in installed:
        return Finding("warn", "nvidia-ml-py is not installed, so the size of VRAM is unknown.", fix)
    return Finding("pass", ", ".join(f"{name} {version}" for name, version in installed.items()) + ".")


def platform(facts: Facts) -> Finding:
    host = facts.host
    if host.wsl:
        return Finding("fail", "WSL has no GDS, and cuFile can abort there.", "Use the direct path, or native Linux.")
    if not host.kernel:
        return Finding("unknown", "The kernel's version is unreadable.")
    if host.virtual_machine:
        detail = f"Linux {host.kernel} in a {'container in a ' if host.container else ''}virtual machine."
        return Finding("warn", detail, "DMA needs both the GPU and the NVMe drive passed through.")
    return Finding("pass", f"Linux {host.kernel}" + (" in a container." if host.container else "."))


def proc_modules(facts: Facts) -> Finding:
    if facts.host.has_proc_modules is None:
        return Finding("unknown", "/proc is unreadable.")
    if facts.host.has_proc_modules:
        return Finding("pass", "/proc/modules exists.")
    detail = "/proc/modules is missing, and cuFile hangs at start without it."
    return Finding("fail", detail, "Use a kernel with loadable modules, and do not mask the file.")


def secure_boot(facts: Facts) -> Finding:
    if facts.host.secure_boot is None:
        return Finding("unknown", "The Secure Boot state is unreadable.")
    if not facts.host.secure_boot:
        return Finding("pass", "Secure Boot is off.")
    detail = "Secure Boot is on: modules that DKMS builds load only if its key is enrolled."
    return Finding("warn", detail, "Check with `mokutil --list-enrolled`; enrol with `mokutil --import`.")


def cufile_json(facts: Facts) -> Finding:
    state, switches = facts.cufile.config, facts.cufile.switches
    where = "the file that CUFILE_ENV_PATH_JSON names" if "CUFILE_ENV_PATH_JSON" in facts.host.environment else None
    where = where or "/etc/cufile.json"
    if state == "missing":
        return Finding("warn", f"cuFile uses its defaults: {where} does not exist.", "Create it to use P2PDMA.")
    if state == "invalid":
        return Finding("fail", f"cuFile cannot parse {where}.", "Correct it. It is JSON, with comments allowed.")
    if state != "ok":
        return Finding("unknown", f"Cannot read {where}.")
    if switches.get("properties.force_compat_mode"):
        return Finding(
            "fail", "properties.force_compat_mode is true, which rules out DMA.", f"Set it false in {where}."
        )
    fallback = "allows" if switches.get("properties.allow_compat_mode", True) else "forbids"
    return Finding("pass", f"cufile.json {fallback} cuFile's silent fallback, and does not force it.")


def environment(facts: Facts) -> Finding:
    variables = facts.host.environment
    if is_set(facts, "CUFILE_FORCE_COMPAT_MODE"):
        return Finding("fail", "CUFILE_FORCE_COMPAT_MODE rules out DMA.", "Unset it.")
    if is_set(facts, "KVIKIO_COMPAT_MODE"):
        return Finding("warn", "KVIKIO_COMPAT_MODE tells KvikIO to bypass cuFile.", "Unset it.")
    listed = ", ".join(f"{name}={value}" for name, value in sorted(variables.items()))
    return Finding("pass", f"{listed}." if listed else "No CUFILE_* or KVIKIO_* variable is set.")


def gdscheck(facts: Facts) -> Finding:
    if facts.cufile.gdscheck == "missing":
        return Finding("skip", "gdscheck is not installed.")
    if facts.cufile.gdscheck != "ok":
        return Finding("unknown", "`gdscheck -p` gave no answer about NVMe.")
    if not facts.cufile.gdscheck_routes:
        return Finding("warn", "gdscheck offers NVMe no DMA route.")
    return Finding("pass", f"gdscheck's candidates for NVMe, not a proof: {', '.join(facts.cufile.gdscheck_routes)}.")


def cufile_log(facts: Facts) -> Finding:
    if facts.cufile.log_signs is None:
        return Finding("skip", "There is no earlier cufile.log to read.")
    meanings = [meaning for sign, meaning in _LOG_MEANINGS.items() if sign in facts.cufile.log_signs]
    if not meanings:
        return Finding("pass", "An earlier cufile.log holds no message that doctor knows.")
    return Finding("warn", f"An earlier cufile.log shows: {'; '.join(meanings)}.", "Go by the counters in read-gds.")
