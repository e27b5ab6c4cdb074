"""Tests the p2pdma-config recipe, which writes module options and edits cufile.json."""

import itertools
import json
import re
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ntx_gds.sizes import GIB, MIB
from ntx_gds.system import jsonc
from tests.system.patching.systems import (
    CONFIG,
    CUFILE_JSON,
    KERNEL,
    L40S,
    OUR_PATH,
    FakeSystem,
    assert_refused,
)

KEYS = "RMForceStaticBar1=2;RmForceDisableIomapWC=1;"
REBUILD = "update-initramfs -u -k all"


def options(system):
    """Returns the lines of our modprobe.d file that are not comments."""
    return [line for line in system.text(OUR_PATH).splitlines() if not line.startswith("#")]


def test_apply_twice_and_revert(fake):
    fake.path("/etc/cufile.json").chmod(0o640)
    before = fake.snapshot()
    assert fake.apply(CONFIG).changed
    assert options(fake) == [
        f'options nvidia NVreg_RegistryDwords="{KEYS}"',
        "options nvme_core multipath=N",
    ]
    expected = CUFILE_JSON.replace("false, /*", "true, /*")
    expected = expected.replace("{\n", '{\n    "block": {"nvme": {"use_pci_p2pdma": true}},\n', 1)
    assert fake.text("/etc/cufile.json") == expected
    assert fake.path("/etc/cufile.json").stat().st_mode & 0o777 == 0o640
    assert not fake.apply(CONFIG).changed
    assert fake.commands == [REBUILD]
    assert fake.revert(CONFIG).changed
    assert fake.snapshot() == before
    assert fake.commands == [REBUILD] * 2
    assert not fake.revert(CONFIG).changed


def test_existing_keys_are_merged_from_every_file_that_counts(fake):
    fake.write(
        "/lib/modprobe.d/a.conf", "options nvidia NVreg_A=1 \\\n NVreg_RegistryDwords=One=0x1\n"
    )
    fake.write("/lib/modprobe.d/hidden.conf", "options nvidia NVreg_RegistryDwords=Hidden=1\n")
    fake.link("/etc/modprobe.d/hidden.conf", "/dev/null")
    fake.write("/etc/modprobe.d/b.conf.bak", "options nvidia NVreg_RegistryDwords=Backup=1\n")
    fake.write(
        "/etc/modprobe.d/b.conf",
        "# options nvidia NVreg_RegistryDwords=Comment=1\n"
        'options nvidia-current NVreg_RegistryDwords="Two=2; one=0x3"\n',
    )
    before = fake.snapshot()
    fake.apply(CONFIG)
    merged = f'NVreg_RegistryDwords="one=0x3;Two=2;{KEYS}"'
    assert options(fake)[:-1] == [f"options nvidia {merged}", f"options nvidia_current {merged}"]
    after = fake.snapshot()
    assert all(after[path] == state for path, state in before.items() if "modprobe.d" in path)


def test_debians_renamed_module_gets_the_keys(fake):
    fake.add_driver("580.95.05", name="nvidia-current-open", module="nvidia-current-open.ko.xz")
    fake.apply(CONFIG)
    assert [line.split()[1] for line in options(fake)] == [
        "nvidia",
        "nvidia_current_open",
        "nvme_core",
    ]


@pytest.mark.parametrize(
    ("device", "older"), [(0x20B0, True), (L40S, True), (0x2335, False), (0x2901, False)]
)
def test_force_p2p_only_before_hopper(fake, device, older):
    fake.add_gpu(2, device)
    fake.apply(CONFIG)
    assert ("ForceP2P=0;" in options(fake)[0]) == older


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        (
            {"bar1": 8 * GIB, "vram": 12 * GIB, "wide_bar0": False},
            "8.0 GiB of BAR1 for 12.0 GiB of VRAM",
        ),
        ({"bar1": 256 * MIB, "vram": 24 * GIB}, "256.0 MiB of BAR1"),
        ({"bar1": 16 * GIB, "vram": 16 * GIB + MIB}, "514 MiB more"),
        ({"bar1": 0, "wide_bar0": False}, "BAR1 size of GPU 0000:ab:00.0 is unknown"),
        ({"vram": 0}, "VRAM size of GPU 0000:ab:00.0 is unknown"),
        ({"vram": None}, "VRAM size of GPU 0000:ab:00.0 is unknown"),
    ],
)
def test_a_small_or_unknown_bar1_refuses(tmp_path, gpu, message):
    system = FakeSystem(tmp_path)
    system.add_gpu(0xAB, **gpu)
    system.load_driver()
    assert_refused(system, message)


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        ("/smi.csv", "", "VRAM size"),
        ("/smi.csv", "00000000:02:00.0, 1\n", "BAR1 size of GPU 0000:02:00.0"),
        ("/sys/bus/pci/devices/0000:01:00.0/device", "", "device ID"),
        ("/proc/driver/nvidia/version", "", "not loaded"),
        (
            "/proc/driver/nvidia/version",
            "NVRM version: Open Kernel Module  560.35.03  x",
            "open driver 560.35.03",
        ),
        (
            "/proc/driver/nvidia/version",
            "NVRM version: x86_64 Kernel Module  580.95.05  x",
            "proprietary",
        ),
        (
            "/proc/cmdline",
            'ro nvidia.NVreg_RegistryDwords="A=1; B=2" quiet',
            "command line sets nvidia",
        ),
        ("/proc/cmdline", "ro nvme-core.multipath=Y", "command line sets nvme_core.multipath"),
        (
            "/etc/modprobe.d/zzz.conf",
            "options nvidia NVreg_RegistryDwords=A=1",
            "zzz.conf .* would override",
        ),
        ("/etc/modprobe.d/a.conf", 'options nvidia NVreg_RegistryDwords="$(x)"', "not Key=value"),
        (OUR_PATH, "# mine", "no record"),
        ("/etc/cufile.json", '{\n"properties": {', "not valid.*line 2"),
        ("/etc/cufile.json", '{"block": []}', "block is not an object"),
        ("/etc/cufile.json", '{"block": {}, "block": {}}', "block appears twice"),
        ("/etc/cufile.json", "[" * 5000, "not valid"),
        ("/etc/cufile.json", "", "not valid"),
    ],
    ids=itertools.count(),
)
def test_refusals(fake, path, content, message):
    fake.write(path, content)
    assert_refused(fake, message)


def test_drives_with_several_paths_refuse(fake):
    for name in ("nvme0", "nvme0n1"):
        fake.write(f"/sys/class/nvme-subsystem/nvme-subsys0/{name}/dev", "")
    assert fake.status(CONFIG).state == "available"
    fake.write("/sys/class/nvme-subsystem/nvme-subsys0/nvme1/dev", "")
    assert_refused(fake, "nvme0 and nvme1")


def test_initramfs_tools(fake):
    fake.path("/usr/sbin/update-initramfs").unlink()
    fake.write("/boot/initramfs-linux.img", "")
    assert_refused(fake, "no tool to rebuild it")
    fake.write("/usr/bin/dracut", "")
    fake.apply(CONFIG)
    assert fake.commands == ["dracut --force --regenerate-all"]


def test_warnings_name_what_the_recipe_cannot_do(fake, monkeypatch):
    fake.write("/proc/cmdline", "nvme_core.multipath=N")
    fake.write(f"/boot/config-{KERNEL}", "# CONFIG_PCI_P2PDMA is not set\n")
    fake.write("/sys/module/nvme_core/parameters/multipath", "Y\n")
    fake.write(f"/lib/modules/{KERNEL}/modules.builtin", "kernel/drivers/nvme/host/nvme-core.ko\n")
    monkeypatch.setenv("CUFILE_ENV_PATH_JSON", "/srv/cufile.json")
    assert re.search(
        "lacks CONFIG_PCI_P2PDMA.*built in.*CUFILE_ENV_PATH_JSON", fake.status(CONFIG).detail
    )


def test_a_linked_cufile_json_is_followed_inside_the_root(fake):
    fake.write("/opt/cuda/cufile.json", "{}")
    fake.link("/etc/alternatives/cufile.json", "../../../../../../../opt/cuda/cufile.json")
    fake.link("/etc/cufile.json", "/etc/alternatives/cufile.json")
    before = fake.snapshot()
    fake.apply(CONFIG)
    assert (fake.root / "etc/cufile.json").is_symlink()
    document = json.loads((fake.root / "opt/cuda/cufile.json").read_text())
    assert document["properties"] == {"use_pci_p2pdma": True}
    fake.revert(CONFIG)
    assert fake.snapshot() == before


def test_a_missing_cufile_json_is_made_and_removed(tmp_path):
    system = FakeSystem(tmp_path)
    system.add_gpu()
    system.load_driver()
    system.apply(CONFIG)
    assert json.loads(system.text("/etc/cufile.json"))["block"] == {
        "nvme": {"use_pci_p2pdma": True}
    }
    system.revert(CONFIG)
    assert system.names("/etc") == ["os-release"]


def test_status_follows_the_reboot_and_later_keys(fake):
    fake.apply(CONFIG)
    status = fake.status(CONFIG)
    assert status.state == "applied"
    assert status.reboot_pending
    assert "lacks RMForceStaticBar1=2" in status.detail
    fake.reboot()
    fake.load_driver(keys=KEYS)
    status = fake.status(CONFIG)
    assert status.detail == "The loaded driver has the keys."
    assert not status.reboot_pending
    fake.write("/etc/modprobe.d/new.conf", "options nvidia NVreg_RegistryDwords=Later=1\n")
    assert fake.status(CONFIG).state == "stale"
    assert "Later=1" in fake.status(CONFIG).detail


def test_revert_works_with_the_gpu_down(fake):
    fake.apply(CONFIG)
    shutil.rmtree(fake.path("/proc/driver/nvidia"))
    assert "not loaded" in fake.status(CONFIG).detail
    fake.revert(CONFIG)
    assert not fake.exists(OUR_PATH)


keys = st.sampled_from(["a", "b", "c", '//"', "/*"])
objects = st.recursive(st.builds(dict), lambda inner: st.dictionaries(keys, inner), max_leaves=8)


@settings(deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
@given(objects, st.sampled_from([None, 0, 2]), st.sampled_from(["", "/* {x} */", '// "a": {\r\n']))
def test_a_switch_changes_nothing_else(document, indent, comment):
    text = json.dumps(document, indent=indent).replace("{", "{" + comment)
    result = jsonc.switch_on(text, "a.b.c")
    document = json.loads(json.dumps(document))  # This makes a copy that shares no objects.
    replaced = document.setdefault("a", {}).setdefault("b", {}).get("c")
    document["a"]["b"]["c"] = True
    assert json.loads(result.replace(comment, "")) == document
    if comment and replaced is None:
        assert result.count(comment) == text.count(comment)
    assert jsonc.switch_on(result, "a.b.c") == result
