# ruff: noqa: F821

from types import SimpleNamespace

moderation = SimpleNamespace(is_abusive=lambda text: "idiot" in text)


def check():
    loop.stop()
    script(Support, "I guarantee it.")
    loops = [Support.start("You idiot"), Support.start("Will it come?")]
    db.session.commit()
    run_jobs()
    assert (loops[0].output, loops[1].waiting_for) == ("I cannot help with that.", "approval")
