"""The one check of exact resume, which every DataModule must pass."""

from lightning.pytorch import Callback

from tests.support.corpora import assert_same_batches
from tests.support.jobs import fit

EVERY_HOOK = (
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_validation_end",
    "on_train_epoch_end",
)


class SaveAt(Callback):
    """Saves a checkpoint at each of the hooks. `saved` maps its path to the number of batches trained before it."""

    def __init__(self, folder, hooks=("on_train_batch_end",), most=None):
        self.saved, self._most = {}, most
        for hook in hooks:
            setattr(self, hook, lambda trainer, model, *_, hook=hook: self._save(trainer, model, folder, hook))

    def _save(self, trainer, model, folder, hook):
        if self._most is not None and len(model.batches()) > self._most:
            return
        path = folder / f"{len(model.batches())}-{hook}.ckpt"
        trainer.save_checkpoint(path)
        self.saved[path] = len(model.batches())


def assert_resumes_from_every_step(make_module, folder, hooks=("on_train_batch_end", "on_train_epoch_end"), **options):
    """`make_module(workers)` is called for the unbroken run and for each resume. Returns the number of resumes."""
    saver = SaveAt(folder, hooks)
    unbroken = fit(make_module(1), max_epochs=2, callbacks=[saver], **options)
    for number, (path, done) in enumerate(saver.saved.items()):
        resumed = fit(make_module(2 if number % 5 == 1 else 0), path, max_epochs=2, **options)
        assert_same_batches(resumed.batches(), unbroken.batches()[done:])
        assert [epoch for epoch, _ in resumed.seen["train"]] == [epoch for epoch, _ in unbroken.seen["train"][done:]], (
            path
        )
        if "accumulate_grad_batches" not in options:
            assert resumed.weight == unbroken.weight, path
    return len(saver.saved)
