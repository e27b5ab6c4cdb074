"""What `apply` or `revert` is about to do. Making a plan changes nothing."""

from dataclasses import dataclass, field

from ntx_gds.system.patching import diff
from ntx_gds.system.patching.dkms import Build, Driver
from ntx_gds.system.patching.machine import decode
from ntx_gds.system.patching.transaction import Edit


@dataclass(frozen=True)
class NothingToDo:
    reason: str


@dataclass(frozen=True)
class Plan:
    """`edits` are made first, then `rebuilds` of `driver`, and only then is any module replaced."""

    edits: list[Edit]
    driver: Driver | None = None
    rebuilds: list[Build] = field(default_factory=list)
    restored_modules: list[Edit] = field(default_factory=list)
    initramfs: tuple[str, ...] | None = None
    warnings: list[str] = field(default_factory=list)
    # Shown in place of an edit's own diff, by path: a diff of a patch file is hard to read.
    shown_as: dict[str, str] = field(default_factory=dict)

    def diff(self) -> str:
        return "".join(self.shown_as.get(edit.path) or _diff(edit) for edit in self.edits)

    def steps(self) -> list[str]:
        restored = sorted({edit.kernel for edit in self.restored_modules if edit.kernel})
        steps = [f"{'Remove' if edit.new is None else 'Write'} {edit.path}" for edit in self.edits]
        steps += [f"Build {self.driver} for kernel {build.kernel}, aside" for build in self.rebuilds]
        steps += ["Once every build has succeeded, replace the modules"] if self.rebuilds else []
        steps += [f"Restore the saved modules of kernel {kernel}" for kernel in restored]
        return steps + ([f"Run {' '.join(self.initramfs)}"] if self.initramfs else [])


def _diff(edit: Edit) -> str:
    old_name, new_name = ("/dev/null" if data is None else edit.path for data in (edit.old, edit.new))
    return diff.unified(decode(edit.old or b""), decode(edit.new or b""), old_name, new_name)
