from tests.support.scripted import write_scripted
from tests.support.terminal import Terminal


def test_a_stopped_answer_is_not_read_again(backend, tmp_path):
    model = write_scripted(tmp_path / "m.gguf", ["One,", " Two,", " Three,", " Four,", " Five."])
    (tmp_path / "pass").write_text("3")
    terminal = Terminal(tmp_path, "-m", model, "--draft", "none", backend=backend)
    try:
        terminal.wait_for_prompt()
        terminal.child.send("Count\r")
        terminal.wait(lambda: "Three," in terminal.text and (tmp_path / "pass.held").exists())
        terminal.child.sendintr()
        terminal.wait_for("Stopping when this pass ends")
        (tmp_path / "pass").unlink()
        terminal.wait_for("stopped at 4 tokens")
        again = terminal.enter("Again")
        assert "One, Two, Three, Four, Five." in again and "26 cached" in again and "tok/s" in again
        terminal.child.sendeof()
        assert terminal.status() == 0
    finally:
        terminal.child.close(force=True)
