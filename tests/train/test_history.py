import tracemalloc

from vltk.train import history
from vltk.train.history import History


def test_it_gives_back_the_rows_that_it_was_given_also_after_a_restart(monkeypatch):
    monkeypatch.setattr(history, "RECENT_ROWS", 3)
    rows, kept = [], History()
    for step in range(1, 20):
        kept.append({"step": step, "loss": 1 / step})
        rows.append(dict(kept.last))
        if step % 7 == 0:
            for row in (kept.last, rows[-1]):
                row["val_loss"] = step / 2
        if step % 5 == 0:
            kept = History(kept.table())
        assert len(kept) == step and all(kept.after(done) == rows[done:] for done in range(step + 1))
        assert kept.validations() == [(at, {"loss": at / 2}) for at in range(7, step + 1, 7)]


def test_a_long_run_holds_no_object_for_each_step():
    kept = History()
    kept.table()  # which imports more of Arrow
    tracemalloc.start()
    for step in range(30_000):
        kept.append({"step": step, "loss": step / 3})
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 30 * len(kept)
