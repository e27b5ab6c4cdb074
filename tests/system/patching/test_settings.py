"""p2pdma-config."""

import itertools
import json
import re
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ntx_gds.errors import NtxError
from ntx_gds.sizes import GIB, MIB
from ntx_gds.system import jsonc
from ntx_gds.system.patching import journal
from ntx_gds.system.patching.modprobe import OUR_PATH
from tests.system.patching.systems import CONFIG, CUFILE_JSON, KERNEL, L40S, PaperSystem

KEYS = "RMForceStaticBar1=1;RmForceDisableIomapWC=1;"
REBUILD = "update-initramfs -u -k all"


def options(system):
    return [line for line in system.text(OUR_PATH).splitlines() if not line.startswith("#")]


def refused(system, message):
    before = system.snapshot()
    with pytest.raises(NtxError, match=message):
        system.apply(CONFIG)
    assert (system.snapshot(), system.commands, system.exists(journal.FOLDER)) == (
        before,
        [],
        False,
    )
    assert system.status(CONFIG).state == "unavailable"


def test_apply_twice_and_revert(paper):
    paper.path("/etc/cufile.json").chmod(0o640)
    before = paper.snapshot()
    assert paper.apply(CONFIG).changed
    assert options(paper) == [
        f'options nvidia NVreg_RegistryDwords="{KEYS}"',
        "options nvme_core multipath=N",
    ]
    assert paper.text("/etc/cufile.json") == CUFILE_JSON.replace("false, /*", "true, /*").replace(
        "{\n", '{\n    "block": {"nvme": {"use_pci_p2pdma": true}},\n', 1
    )
    assert paper.path("/etc/cufile.json").stat().st_mode & 0o777 == 0o640
    assert not paper.apply(CONFIG).changed
    assert paper.commands == [REBUILD]
    assert paper.revert(CONFIG).changed
    assert (paper.snapshot(), paper.commands) == (before, [REBUILD] * 2)
    assert not paper.revert(CONFIG).changed


def test_existing_keys_are_merged_from_every_file_that_counts(paper):
    paper.write(
        "/lib/modprobe.d/a.conf", "options nvidia NVreg_A=1 \\\n NVreg_RegistryDwords=One=0x1\n"
    )
    paper.write("/lib/modprobe.d/hidden.conf", "options nvidia NVreg_RegistryDwords=Hidden=1\n")
    paper.link("/etc/modprobe.d/hidden.conf", "/dev/null")
    paper.write("/etc/modprobe.d/b.conf.bak", "options nvidia NVreg_RegistryDwords=Backup=1\n")
    paper.write(
        "/etc/modprobe.d/b.conf",
        "# options nvidia NVreg_RegistryDwords=Comment=1\n"
        'options nvidia-current NVreg_RegistryDwords="Two=2; rmforcestaticbar1=0"\n',
    )
    before = paper.snapshot()
    paper.apply(CONFIG)
    merged = f'NVreg_RegistryDwords="One=0x1;Two=2;{KEYS}"'
    assert options(paper)[:-1] == [f"options nvidia {merged}", f"options nvidia_current {merged}"]
    assert all(
        paper.snapshot()[path] == state for path, state in before.items() if "modprobe.d" in path
    )


def test_debians_renamed_module_gets_the_keys(paper):
    paper.add_driver("580.95.05", name="nvidia-current-open", module="nvidia-current-open.ko.xz")
    paper.apply(CONFIG)
    assert [line.split()[1] for line in options(paper)] == [
        "nvidia",
        "nvidia_current_open",
        "nvme_core",
    ]


@pytest.mark.parametrize(
    ("device", "older"), [(0x20B0, True), (L40S, True), (0x2335, False), (0x2901, False)]
)
def test_force_p2p_only_before_hopper(paper, device, older):
    paper.add_gpu(2, device)
    paper.apply(CONFIG)
    assert ("ForceP2P=0;" in options(paper)[0]) == older


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        (
            {"bar1": 8 * GIB, "vram": 12 * GIB, "wide_bar0": False},
            "8.0 GiB of BAR1 for 12.0 GiB of VRAM",
        ),
        ({"bar1": 256 * MIB, "vram": 24 * GIB}, "256.0 MiB of BAR1"),
        ({"bar1": 16 * GIB, "vram": 16 * GIB + MIB}, "would not start"),
        ({"bar1": 0, "wide_bar0": False}, "BAR1 size of GPU 0000:ab:00.0 is unknown"),
        ({"vram": 0}, "VRAM size of GPU 0000:ab:00.0 is unknown"),
        ({"vram": None}, "VRAM size of GPU 0000:ab:00.0 is unknown"),
    ],
)
def test_any_gpu_with_a_small_or_unknown_bar1_refuses(paper, gpu, message):
    paper.add_gpu(0xAB, **gpu)
    refused(paper, message)


def test_bar1_equal_to_vram_is_enough(paper):
    paper.add_gpu(0xAB, bar1=16 * GIB, vram=16 * GIB, wide_bar0=False)
    assert paper.apply(CONFIG).changed


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        ("/smi.csv", "", "VRAM size"),
        ("/smi.csv", "00000000:01:00.0, 1\n00000000:02:00.0, 1\n", "BAR1 size of GPU 0000:02:00.0"),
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
def test_refusals(paper, path, content, message):
    paper.write(path, content)
    refused(paper, message)


def test_drives_with_several_paths_refuse(paper):
    for name in ("nvme0", "nvme0n1"):
        paper.write(f"/sys/class/nvme-subsystem/nvme-subsys0/{name}/dev", "")
    assert paper.status(CONFIG).state == "available"
    paper.write("/sys/class/nvme-subsystem/nvme-subsys0/nvme1/dev", "")
    refused(paper, "nvme0 and nvme1")


def test_initramfs_tools(paper):
    paper.path("/usr/sbin/update-initramfs").unlink()
    paper.write("/boot/initramfs-linux.img", "")
    refused(paper, "no tool to rebuild it")
    paper.write("/usr/bin/dracut", "")
    paper.apply(CONFIG)
    assert paper.commands == ["dracut --force --regenerate-all"]


def test_warnings_name_what_the_recipe_cannot_do(paper, monkeypatch):
    paper.write("/proc/cmdline", "nvme_core.multipath=N")
    paper.write(f"/boot/config-{KERNEL}", "# CONFIG_PCI_P2PDMA is not set\n")
    paper.write("/sys/module/nvme_core/parameters/multipath", "Y\n")
    paper.write(f"/lib/modules/{KERNEL}/modules.builtin", "kernel/drivers/nvme/host/nvme-core.ko\n")
    monkeypatch.setenv("CUFILE_ENV_PATH_JSON", "/srv/cufile.json")
    assert re.search(
        "lacks CONFIG_PCI_P2PDMA.*built in.*CUFILE_ENV_PATH_JSON", paper.status(CONFIG).detail
    )


def test_a_linked_cufile_json_is_followed_inside_the_root(paper):
    paper.write("/opt/cuda/cufile.json", "{}")
    paper.link("/etc/alternatives/cufile.json", "../../../../../../../opt/cuda/cufile.json")
    paper.link("/etc/cufile.json", "/etc/alternatives/cufile.json")
    before = paper.snapshot()
    paper.apply(CONFIG)
    assert (paper.root / "etc/cufile.json").is_symlink()
    assert json.loads((paper.root / "opt/cuda/cufile.json").read_text())["properties"] == {
        "use_pci_p2pdma": True
    }
    paper.revert(CONFIG)
    assert paper.snapshot() == before


def test_a_missing_cufile_json_is_made_and_removed(tmp_path):
    system = PaperSystem(tmp_path)
    system.add_gpu()
    system.load_driver()
    system.apply(CONFIG)
    assert json.loads(system.text("/etc/cufile.json"))["block"] == {
        "nvme": {"use_pci_p2pdma": True}
    }
    system.revert(CONFIG)
    assert system.names("/etc") == ["os-release"]


def test_status_follows_the_reboot_and_later_keys(paper):
    paper.apply(CONFIG)
    status = paper.status(CONFIG)
    assert (status.state, status.reboot_pending) == ("applied", True)
    assert "lacks RMForceStaticBar1=1" in status.detail
    paper.reboot()
    paper.load_driver(keys=KEYS)
    status = paper.status(CONFIG)
    assert (status.detail, status.reboot_pending) == ("The loaded driver has the keys.", False)
    paper.write("/etc/modprobe.d/new.conf", "options nvidia NVreg_RegistryDwords=Later=1\n")
    assert (paper.status(CONFIG).state, "Later=1" in paper.status(CONFIG).detail) == ("stale", True)


def test_revert_works_with_the_gpu_down(paper):
    paper.apply(CONFIG)
    shutil.rmtree(paper.path("/proc/driver/nvidia"))
    assert "not loaded" in paper.status(CONFIG).detail
    paper.revert(CONFIG)
    assert not paper.exists(OUR_PATH)


keys = st.sampled_from(["a", "b", "c", '//"', "/*"])
objects = st.recursive(st.builds(dict), lambda inner: st.dictionaries(keys, inner), max_leaves=8)


@settings(deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
@given(objects, st.sampled_from([None, 0, 2]), st.sampled_from(["", "/* {x} */", '// "a": {\r\n']))
def test_a_switch_changes_nothing_else(document, indent, comment):
    text = json.dumps(document, indent=indent).replace("{", "{" + comment)
    result, document = jsonc.switch_on(text, "a.b.c"), json.loads(json.dumps(document))
    replaced = document.setdefault("a", {}).setdefault("b", {}).get("c")
    document["a"]["b"]["c"] = True
    assert json.loads(result.replace(comment, "")) == document
    if comment and replaced is None:
        assert result.count(comment) == text.count(comment)
    assert jsonc.switch_on(result, "a.b.c") == result
