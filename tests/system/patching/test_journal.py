"""The stored format, and what happens when a run cannot go on."""

import errno
import hashlib
import json

import pytest

from ntx_gds.errors import NtxError
from ntx_gds.report import Reporter
from ntx_gds.system.patching import actions, files, journal
from ntx_gds.system.patching.modprobe import OUR_PATH
from ntx_gds.system.patching.recipe import find_recipe
from tests.system.patching.systems import CONFIG, CUFILE_JSON

# Format 1, as users have it on disk. Never edit this to suit the code.
FORMAT_1 = """{
 "version": 1,
 "applied": [{
  "recipe": "since-retired", "driver": null, "folders": [], "depmod": [], "initramfs": true,
  "changes": [{"path": "/etc/a.conf", "kernel": null,
               "before": {"sha256": "OLD", "mode": 384, "uid": UID, "gid": GID},
               "after": {"sha256": "NEW", "mode": 384, "uid": UID, "gid": GID}}]
 }],
 "pending": {
  "recipe": "follow-pfn", "driver": "nvidia/565.77", "folders": ["/etc/made"], "depmod": ["6.15.0-scratch"],
  "initramfs": false,
  "changes": [{"path": "/etc/made/b.ko", "kernel": "6.15.0-scratch", "before": null,
               "after": {"sha256": "NEW", "mode": 420, "uid": UID, "gid": GID}}]
 },
 "changed_in_boot": {"since-retired": "0"}
}"""


def test_format_1_is_recovered_and_reverted(paper):
    owner = paper.root.stat()
    text = FORMAT_1.replace("UID", str(owner.st_uid)).replace("GID", str(owner.st_gid))
    for word in ("OLD", "NEW"):
        digest = hashlib.sha256(word.encode()).hexdigest()
        text = text.replace(word, digest)
        paper.write(f"/var/lib/ntx-gds/saved/{digest}", word)
    paper.write("/var/lib/ntx-gds/journal.json", text)
    paper.write("/etc/a.conf", "NEW")
    paper.write("/etc/made/b.ko", "NEW")
    journal.store_journal(paper, journal.load_journal(paper))
    assert json.loads(paper.text(journal.JOURNAL)) == json.loads(text)

    paper.revert("since-retired")
    assert (paper.text("/etc/a.conf"), paper.path("/etc/a.conf").stat().st_mode & 0o777) == (
        "OLD",
        0o600,
    )
    assert not paper.exists("/etc/made")
    assert paper.commands == ["depmod -a 6.15.0-scratch", "update-initramfs -u -k all"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "newer ntx-gds"),
        ('"version": 1', '"version": "1"', "damaged"),
        ('"applied"', '"other"', "damaged"),
        ('"sha256": "', '"sha256": "../', "damaged"),
        ('"path": "/', '"path": "', "damaged"),
        ("{", "[", "damaged"),
    ],
)
def test_a_journal_that_cannot_be_read_is_left_alone(paper, old, new, message):
    paper.apply(CONFIG)
    paper.edit(journal.JOURNAL, old, new)
    before = paper.snapshot(), paper.text(journal.JOURNAL), paper.names(journal.SAVED)
    for action in (paper.apply, paper.revert):
        with pytest.raises(NtxError, match=message):
            action(CONFIG)
    assert (paper.snapshot(), paper.text(journal.JOURNAL), paper.names(journal.SAVED)) == before
    assert paper.status(CONFIG).state == "unknown"


def test_revert_refuses_an_edit_and_its_remedy_works(paper):
    paper.apply(CONFIG)
    paper.edit("/etc/cufile.json", "kept", "mine")
    edited = paper.snapshot()
    with pytest.raises(NtxError, match="cufile.json was edited") as refusal:
        paper.revert(CONFIG)
    with pytest.raises(NtxError, match="edited"):
        paper.apply(CONFIG)
    assert (paper.snapshot(), paper.status(CONFIG).state) == (edited, "edited")
    paper.write(
        "/etc/cufile.json",
        paper.peek(next(w for w in str(refusal.value).split() if journal.SAVED in w)),
    )
    paper.revert(CONFIG)
    assert paper.text("/etc/cufile.json") == CUFILE_JSON


def test_revert_after_recovery_by_hand(paper):
    before = paper.snapshot()
    paper.apply(CONFIG)
    paper.path(OUR_PATH).unlink()
    paper.revert(CONFIG)
    assert (paper.snapshot(), len(paper.commands)) == (before, 2)


def test_a_damaged_copy_is_never_restored(paper):
    paper.apply(CONFIG)
    applied = paper.snapshot()
    paper.write(f"{journal.SAVED}/{files.digest(CUFILE_JSON.encode())}", "rot")
    with pytest.raises(NtxError, match="missing or damaged"):
        paper.revert(CONFIG)
    assert paper.snapshot() == applied


@pytest.mark.parametrize("action", ["apply", "revert"])
def test_a_failing_initramfs_leaves_the_safe_files_and_is_retried(paper, action):
    before = paper.snapshot()
    if action == "revert":
        paper.apply(CONFIG)
    paper.failing = True
    with pytest.raises(NtxError, match="update-initramfs.*failed.*before you reboot"):
        getattr(paper, action)(CONFIG)
    assert (paper.snapshot(), paper.status(CONFIG).state) == (before, "interrupted")
    paper.failing, paper.commands = False, []
    paper.revert(CONFIG)
    assert (len(paper.commands), paper.status(CONFIG).state) == (1, "available")


def test_a_full_disk_rolls_back(paper, monkeypatch):
    before, replace = paper.snapshot(), files.replace

    def full_at_cufile(path, *arguments):
        if path.name == "cufile.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(path, *arguments)

    monkeypatch.setattr(files, "replace", full_at_cufile)
    with pytest.raises(NtxError, match="No space left.*rolled back"):
        paper.apply(CONFIG)
    assert paper.snapshot() == before


def test_an_edit_made_while_the_question_waits_is_kept(paper):
    def confirm(plan):
        paper.write("/etc/cufile.json", "{} // mine")
        return True

    with pytest.raises(NtxError, match="changed while"):
        actions.apply(paper, find_recipe(CONFIG), confirm, Reporter())
    assert (paper.text("/etc/cufile.json"), paper.exists(OUR_PATH)) == ("{} // mine", False)


def test_a_run_that_overtakes_another_is_kept(paper):
    with pytest.raises(NtxError, match="Another"):
        actions.apply(
            paper, find_recipe(CONFIG), lambda plan: paper.apply(CONFIG).changed, Reporter()
        )
    assert (paper.status(CONFIG).state, len(journal.load_journal(paper).applied)) == ("applied", 1)
