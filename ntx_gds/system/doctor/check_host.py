"""Checks the platform, the Python packages, and cuFile's settings and tools."""

from ntx_gds.backend.cuda.packages import (
    MIN_COUNTERS_BINDINGS,
    MIN_DRIVER_BRANCH,
    MIN_DRIVER_VERSION,
    best_generation,
    generations_of,
)
from ntx_gds.system.doctor.check_gpu import cuda_ran, driver_fix
from ntx_gds.system.doctor.facts import Facts, version_numbers
from ntx_gds.system.doctor.finding import Finding, Status

_CUDA_13 = 13000
# Maps each package that the CUDA backend needs to the start of its distributions' names.
_REQUIRED_PACKAGES = {"CuPy": "cupy", "KvikIO": "kvikio", "cuda-python": "cuda-"}
_TRUE_VALUES = ("1", "true", "on", "yes")
_LOG_MEANINGS = {
    "bar1": (
        "a registration exceeded what was left of BAR1 (register smaller buffers, or enlarge BAR1)"
    ),
    "invalid-value": (
        "CUDA_ERROR_INVALID_VALUE, which suggests the UVM refcount bug (see uvm-refcount)"
    ),
    "801": (
        "error 801, which proves nothing alone (P2PDMA is off, keys are missing, or BAR1 is small)"
    ),
}


def is_enabled(facts: Facts, variable: str) -> bool:
    """Returns whether an environment variable is set to a true value."""
    return facts.host.environment.get(variable, "").lower() in _TRUE_VALUES


def packages(facts: Facts) -> Finding:
    """Checks that the CUDA packages are installed, and suit the driver."""
    installed = facts.host.packages
    cuda_version = facts.driver.cuda_version or _CUDA_13
    severity: Status = "warn" if cuda_ran(facts) else "fail"
    if cuda_version < MIN_DRIVER_VERSION:
        fix = driver_fix(facts, f"Update the driver to {MIN_DRIVER_BRANCH} or newer.")
        return Finding(severity, "The packages need CUDA 12; the driver is older.", fix)

    best = best_generation(cuda_version)
    generations = set(generations_of(installed).values())
    fix = f"In the ntx-gds checkout, run `pip install '.[cu{best}]'`."
    if generations - {best}:
        fix = f"Make a fresh environment. {fix}"

    missing = []
    for label, prefix in _REQUIRED_PACKAGES.items():
        if not any(name.startswith(prefix) for name in installed):
            missing.append(label)
    if missing:
        return Finding(severity, f"Not installed: {', '.join(missing)}.", fix)
    cupy_builds = [name for name in installed if name.startswith("cupy")]
    if len(cupy_builds) > 1:
        detail = "Several builds of CuPy overwrite each other."
        return Finding("warn", detail, f"Uninstall them all. {fix}")
    newest = max(generations, default=best)
    if newest > cuda_version // 1000:
        return Finding(severity, f"The packages need CUDA {newest}; the driver is older.", fix)
    if len(generations) > 1:
        return Finding(severity, "The packages are for different CUDA generations.", fix)
    bindings = installed.get("cuda-bindings")
    if MIN_COUNTERS_BINDINGS[:1] <= version_numbers(bindings) < MIN_COUNTERS_BINDINGS:
        detail = f"cuda-bindings {bindings} cannot read cuFile's counters, which prove DMA."
        return Finding("warn", detail, fix)
    if "nvidia-ml-py" not in installed:
        detail = "nvidia-ml-py is not installed, so the size of VRAM is unknown."
        return Finding("warn", detail, fix)
    versions = ", ".join(f"{name} {version}" for name, version in installed.items())
    return Finding("pass", f"{versions}.")


def platform(facts: Facts) -> Finding:
    """Checks that this is Linux on real hardware, not WSL or a virtual machine."""
    host = facts.host
    if host.wsl:
        detail = "WSL has no GDS, and cuFile can abort there."
        return Finding("fail", detail, "Use the direct path, or native Linux.")
    if not host.kernel:
        return Finding("unknown", "The kernel's version is unreadable.")
    description = f"Linux {host.kernel}"
    if host.container:
        description += " in a container"
    if host.virtual_machine:
        fix = "DMA needs both the GPU and the NVMe drive passed through."
        return Finding("warn", f"{description} in a virtual machine.", fix)
    return Finding("pass", f"{description}.")


def proc_modules(facts: Facts) -> Finding:
    """Checks that /proc/modules exists, since cuFile hangs without it."""
    if facts.host.has_proc_modules is None:
        return Finding("unknown", "/proc is unreadable.")
    if facts.host.has_proc_modules:
        return Finding("pass", "/proc/modules exists.")
    detail = "/proc/modules is missing, and cuFile hangs at start without it."
    return Finding("fail", detail, "Use a kernel with loadable modules, and do not mask the file.")


def secure_boot(facts: Facts) -> Finding:
    """Warns if Secure Boot could reject the modules that DKMS builds."""
    if facts.host.secure_boot is None:
        return Finding("unknown", "The Secure Boot state is unreadable.")
    if not facts.host.secure_boot:
        return Finding("pass", "Secure Boot is off.")
    detail = "Secure Boot is on: modules that DKMS builds load only if its key is enrolled."
    fix = "Check with `mokutil --list-enrolled`; enrol with `mokutil --import`."
    return Finding("warn", detail, fix)


def cufile_json(facts: Facts) -> Finding:
    """Checks that cufile.json is valid and does not force cuFile's compatibility mode."""
    file = "/etc/cufile.json"
    if "CUFILE_ENV_PATH_JSON" in facts.host.environment:
        file = "the file that CUFILE_ENV_PATH_JSON names"
    state = facts.cufile.config
    if state == "missing":
        detail = f"cuFile uses its defaults: {file} does not exist."
        return Finding("warn", detail, "Create it to use P2PDMA.")
    if state == "invalid":
        fix = "Correct it. It is JSON, with comments allowed."
        return Finding("fail", f"cuFile cannot parse {file}.", fix)
    if state != "ok":
        return Finding("unknown", f"Cannot read {file}.")
    switches = facts.cufile.switches
    if switches.get("properties.force_compat_mode"):
        detail = "properties.force_compat_mode is true, which rules out DMA."
        return Finding("fail", detail, f"Set it false in {file}.")
    verb = "allows" if switches.get("properties.allow_compat_mode", True) else "forbids"
    return Finding("pass", f"cufile.json {verb} cuFile's silent fallback, and does not force it.")


def environment(facts: Facts) -> Finding:
    """Checks that no environment variable turns DMA off."""
    if is_enabled(facts, "CUFILE_FORCE_COMPAT_MODE"):
        return Finding("fail", "CUFILE_FORCE_COMPAT_MODE rules out DMA.", "Unset it.")
    if is_enabled(facts, "KVIKIO_COMPAT_MODE"):
        return Finding("warn", "KVIKIO_COMPAT_MODE tells KvikIO to bypass cuFile.", "Unset it.")
    variables = facts.host.environment
    if not variables:
        return Finding("pass", "No CUFILE_* or KVIKIO_* variable is set.")
    assignments = ", ".join(f"{name}={value}" for name, value in sorted(variables.items()))
    return Finding("pass", f"{assignments}.")


def gdscheck(facts: Facts) -> Finding:
    """Reports the routes that NVIDIA's gdscheck offers for NVMe."""
    if facts.cufile.gdscheck == "missing":
        return Finding("skip", "gdscheck is not installed.")
    if facts.cufile.gdscheck != "ok":
        return Finding("unknown", "`gdscheck -p` gave no answer about NVMe.")
    if not facts.cufile.gdscheck_routes:
        return Finding("warn", "gdscheck offers NVMe no DMA route.")
    routes = ", ".join(facts.cufile.gdscheck_routes)
    return Finding("pass", f"gdscheck's candidates for NVMe, not a proof: {routes}.")


def cufile_log(facts: Facts) -> Finding:
    """Explains the known messages in a cufile.log that another program left."""
    signs = facts.cufile.log_signs
    if signs is None:
        return Finding("skip", "There is no earlier cufile.log to read.")
    meanings = [meaning for sign, meaning in _LOG_MEANINGS.items() if sign in signs]
    if not meanings:
        return Finding("pass", "An earlier cufile.log holds no message that doctor knows.")
    detail = f"An earlier cufile.log shows: {'; '.join(meanings)}."
    return Finding("warn", detail, "Go by the counters in read-gds.")
