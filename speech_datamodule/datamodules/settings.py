"""A DataModule's settings as Lightning and its users meet them: fixed once made, logged, and read from checkpoints."""

import functools
import inspect
from collections.abc import MutableMapping
from typing import IO, Any, ClassVar, TypeVar

from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import LightningDataModule

from speech_datamodule.datamodules import checkpoint
from speech_datamodule.datamodules.checkpoint_files import read_plain, state_in
from speech_datamodule.datamodules.own_settings import own_settings
from speech_datamodule.datamodules.workers import Loader
from speech_datamodule.errors import FixedSettingError
from speech_datamodule.options import PathLike

Module = TypeVar("Module", bound="ConfiguredDataModule")

# The settings that can hold a user's own object. A tokenizer is known by its behaviour instead.
_COMPONENT_SETTINGS = ("features", "transforms", "split_transforms", "augment", "tokens")


class ConfiguredDataModule(LightningDataModule):
    _kind: ClassVar[str]
    _saves_own_hparams = False

    def __init__(self) -> None:
        super().__init__()
        self._log_hyperparams = self._log_hyperparams or not self._saves_own_hparams
        self._own_settings: dict[str, dict[str, Any]] = {}

    def _saved_settings(self) -> dict[str, Any]:
        """The constructor's arguments that a checkpoint holds."""
        raise NotImplementedError

    def _adopt(self, state: dict[str, Any], *, with_place: bool) -> None:
        """Takes a checkpoint's assets, and perhaps its place in training, without reading the corpus."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _argument_names(self.__class__.__mro__):
            fixed = vars(self).setdefault("_fixed_names", set())
            if _is_being_made(self):
                fixed.add(name)
            elif name == "loader":
                # It shapes no batch, and is read each time that a loader is made.
                value = Loader.of(value)
            # A subclass may keep something of its own under a name such as `train`.
            elif name in fixed or _is_ours(type(self)):
                raise FixedSettingError(
                    f"data.{name} cannot be changed once the DataModule is made, since plans and loaders follow from "
                    f"it. Make a new {type(self).__name__}({name}=...)."
                )
        if name in _COMPONENT_SETTINGS and "_own_settings" in vars(self):
            # Now, before it is first called, so that counters and caches inside it are as they will be on a resume.
            self._own_settings[name] = own_settings(value, f"data.{name}")
        super().__setattr__(name, value)

    def _without_moving_parts(self, fingerprint: dict[str, Any]) -> dict[str, Any]:
        """What has changed inside a user's component since we were made, such as a counter, is no setting."""
        moved = set()
        for name, at_first in self._own_settings.items():
            now = own_settings(getattr(self, name), f"data.{name}") if at_first else {}
            moved |= {key for key, value in at_first.items() if now.get(key) != value}
        kept = {key: value for key, value in fingerprint["components"].items() if key not in moved}
        return fingerprint | {"components": kept}

    @classmethod
    def from_checkpoint(cls: type[Module], path: PathLike, **overrides: Any) -> Module:
        """The DataModule that made the checkpoint, with its assets. It reads no corpus until batches are asked for."""
        state = state_in(read_plain(path, overrides.get("remote")), path, cls._kind)
        module = cls._from_settings(state, overrides)
        module._adopt(state, with_place=False)
        return module

    @classmethod
    def load_from_checkpoint(
        cls: type[Module],
        checkpoint_path: PathLike | IO[bytes],
        map_location: Any = None,
        hparams_file: PathLike | None = None,
        weights_only: bool | None = None,
        **overrides: Any,
    ) -> Module:
        """As `from_checkpoint`. A plain loop over the training loader also goes on from the checkpoint's place."""
        content = read_plain(checkpoint_path, overrides.get("remote"))
        has_own_constructor = not _is_ours(next(parent for parent in cls.__mro__ if "__init__" in vars(parent)))
        if hparams_file or (has_own_constructor and cls.CHECKPOINT_HYPER_PARAMS_NAME in content):
            if hasattr(checkpoint_path, "seek"):
                checkpoint_path.seek(0)
            load: Any = super().load_from_checkpoint
            return load(checkpoint_path, map_location, hparams_file, weights_only, **overrides)
        state = state_in(content, checkpoint_path, cls._kind)
        try:
            module = cls._from_settings(state, overrides)
        except TypeError:
            if not has_own_constructor:
                raise
            # This subclass chooses its own settings.
            module = cls(**overrides)
        module._adopt(state, with_place=True)
        return module

    @classmethod
    def _from_settings(cls: type[Module], state: dict[str, Any], overrides: dict[str, Any]) -> Module:
        checkpoint.require_format(state, cls._kind)
        saved = {name: value for name, value in state["settings"].items() if name not in overrides}
        return cls(**{name: checkpoint.rebuild(value, name) for name, value in saved.items()}, **overrides)

    @property
    def hparams(self) -> MutableMapping[str, Any]:
        """The settings as plain values, unless a subclass has called `save_hyperparameters`."""
        if "_hparams" not in vars(self):
            self._hparams = AttributeDict({} if self._saves_own_hparams else self._logged_settings())
        return self._hparams

    @property
    def hparams_initial(self) -> AttributeDict:
        """What loggers get. Lightning refuses a key that the model has too, so ours then becomes `data.<key>`."""
        own = super().hparams_initial
        model = self.trainer and self.trainer.lightning_module
        taken = {*own, *(model.hparams_initial if model else ())}
        ours = {f"data.{name}" if name in taken else name: value for name, value in self._logged_settings().items()}
        return AttributeDict({name: value for name, value in ours.items() if name not in taken} | dict(own))

    def save_hyperparameters(self, *names: Any, frame: Any = None, **options: Any) -> None:
        """Lightning gives these back to the subclass's constructor, so ours must not be among them."""
        if not self._saves_own_hparams:
            vars(self).pop("_hparams", None)
        self._saves_own_hparams, here = True, inspect.currentframe()
        super().save_hyperparameters(*names, frame=frame or (here and here.f_back), **options)

    def _logged_settings(self) -> dict[str, Any]:
        return {
            name: checkpoint.as_config(value, name)
            for name, value in checkpoint.describe(self._saved_settings()).items()
        }


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("speech_datamodule.")


@functools.cache
def _argument_names(classes: tuple[type, ...]) -> frozenset[str]:
    constructors = [vars(parent)["__init__"] for parent in classes if _is_ours(parent) and "__init__" in vars(parent)]
    return frozenset(name for one in constructors for name in inspect.getfullargspec(one).kwonlyargs)


def _is_being_made(module: object) -> bool:
    """A subclass's constructor may go on after ours has returned."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if (
            frame.f_code.co_name == "__init__"
            and frame.f_code.co_argcount
            and frame.f_locals.get(frame.f_code.co_varnames[0]) is module
        ):
            return True
    return False
