"""A DataModule's settings: they are fixed once it is made, given to loggers, and read back from checkpoints."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from typing import IO, TYPE_CHECKING, Any, ClassVar, TypeVar, cast, get_args

from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import LightningDataModule

from speech_datamodule.config.options import OUR_NAMES, PathLike, suggestion
from speech_datamodule.config.settings import Settings
from speech_datamodule.corpus.config import Loader
from speech_datamodule.corpus.reader import ROLES
from speech_datamodule.loader.record import Record
from speech_datamodule.pipeline.pipeline import Engine
from speech_datamodule.state import checkpoint
from speech_datamodule.state.checkpoint_files import (
    local_checkpoint,
    part_for_lightning,
    read_plain,
    state_in,
    with_tied_remote,
)
from speech_datamodule.state.secrets import hiding_secrets
from speech_datamodule.util.errors import FixedSettingError, UnknownArgumentError

Module = TypeVar("Module", bound="ConfiguredDataModule")
Constructor = TypeVar("Constructor", bound=Callable[..., None])

# These are not read from their attributes, so a subclass may keep something of its own under such a name.
_HIDDEN = ("root", *ROLES, "cache_dir", "remote")


def suggests_arguments(constructor: Constructor) -> Constructor:
    """Makes the error for an unknown argument suggest the nearest name."""
    parameters = list(inspect.signature(constructor).parameters.values())[1:]
    known = [parameter.name for parameter in parameters]

    @functools.wraps(constructor)
    def checking(self: Any, /, *arguments: Any, **named: Any) -> None:
        for name in named:
            if name not in known:
                hint = _groups_that_take(name, parameters) or suggestion(name, known)
                raise UnknownArgumentError(
                    f"{constructor.__qualname__.partition('.')[0]} has no argument {name!r} (data.{name} in a config). "
                    f"{hint}docs/configuration.md lists the keys."
                )
        constructor(self, *arguments, **named)

    return cast(Constructor, checking)


def _groups_that_take(name: str, parameters: list[inspect.Parameter]) -> str:
    """Returns a sentence that shows where an option such as `num_workers` belongs, or nothing if no group has it."""
    name = OUR_NAMES.get(name, name)
    places = [
        f'{parameter.name}={{"{name}": ...}}'
        for parameter in parameters
        if any(name in getattr(kind, "__dataclass_fields__", ()) for kind in get_args(parameter.annotation))
    ]
    return f"Did you mean {' or '.join(places)}? " if places else ""


def engine_of(module: "ConfiguredDataModule") -> Engine:
    """Gives the tools and recipes a DataModule's engine. As a method, it would be part of the public interface."""
    return module._engine


def kind_of(module: "ConfiguredDataModule") -> str:
    return module._kind


def with_settings(module: Module, changed: Mapping[str, Any]) -> Module:
    """A copy that keeps the module's class, attributes and assets, and has no position in training."""
    other = copy.copy(module)
    other.trainer = None
    other._configure(module._make_engine, module._arguments | dict(changed))
    other._engine.store.assets |= module._engine.store.assets
    return other


class ConfiguredDataModule(LightningDataModule):
    """A DataModule's constructor lists its arguments, and hands them to `_configure` with what makes its engine."""

    # The class's name in a checkpoint, which a user's subclass keeps.
    _kind: ClassVar[str]
    _saves_own_hparams = False

    def _configure(self, make_engine: Callable[[Settings], Engine], arguments: Mapping[str, Any]) -> None:
        self._log_hyperparams = self._log_hyperparams or not self._saves_own_hparams
        self._make_engine = make_engine
        self._arguments = {name: value for name, value in arguments.items() if name not in ("self", "__class__")}
        self._connect(make_engine(Settings(self._arguments)))

    def _connect(self, engine: Engine) -> None:
        self._engine, self._record = engine, Record(engine)
        vars(self).update({name: engine.settings[name] for name in self._arguments if self._is_attribute(name)})
        vars(self).setdefault("root", engine.reader.paths.root)

    def _adopt(self, state: dict[str, Any], overrides: Mapping[str, Any], *, with_position: bool) -> None:
        """Takes a checkpoint's assets, and perhaps its position in training, without reading the corpus."""
        raise NotImplementedError

    def _is_attribute(self, name: str) -> bool:
        is_asset = name in self._engine.asset_sources or isinstance(getattr(type(self), name, None), property)
        return name not in _HIDDEN and not is_asset

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self).get("_arguments", ()) or not (
            self._is_attribute(name) or is_defined_in_package(type(self))
        ):
            super().__setattr__(name, value)
        elif name == "loader":
            # It shapes no batch, and is read each time that a loader is made.
            self._arguments[name] = self._engine.run.loader = vars(self)[name] = Loader.of(value)
        elif _is_being_made(self):
            self._configure(self._make_engine, self._arguments | {name: value})
        else:
            raise FixedSettingError(
                f"data.{name} cannot be changed once the DataModule is made, since plans and loaders follow from "
                f"it. Make a new {type(self).__name__}({name}=...)."
            )

    if TYPE_CHECKING:
        # The settings can be read as attributes.
        def __getattr__(self, name: str) -> Any: ...

    @classmethod
    def from_checkpoint(cls: type[Module], path: PathLike, **overrides: Any) -> Module:
        """Makes the DataModule that wrote a checkpoint, with its settings and assets.

        It needs no corpus and no cache until you ask for batches.

        Args:
            path: The checkpoint's path or URL, or the folder of a sharded checkpoint.
            **overrides: Arguments that replace the saved ones, such as `predict`. Objects and functions of your own
                must be passed again. Another tokenizer, other statistics or other labels are refused, and so is
                evaluation with other features.
        """
        overrides = with_tied_remote(path, overrides)
        state = state_in(read_plain(path, overrides.get("remote")), path, cls._kind)
        module = cls._from_settings(state, overrides)
        module._adopt(state, overrides, with_position=False)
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
        """Does what `from_checkpoint` does, and a plain loop over the training loader goes on from the saved position.

        A subclass that calls `save_hyperparameters` is made from those, as in Lightning.

        Args:
            checkpoint_path: The checkpoint's path or URL, or an open file.
            map_location: Where tensors among a subclass's hyperparameters are put.
            hparams_file: A file of hyperparameters, as in Lightning.
            weights_only: Lightning's argument. Whatever it is, pickled code is refused, and never run.
            **overrides: Arguments that replace the saved ones.
        """
        overrides = with_tied_remote(checkpoint_path, overrides)
        file = local_checkpoint(checkpoint_path, overrides.get("remote"))
        content = read_plain(file, name=checkpoint_path)
        has_own_constructor = not is_defined_in_package(
            next(parent for parent in cls.__mro__ if "__init__" in vars(parent))
        )
        if hparams_file or (has_own_constructor and cls.CHECKPOINT_HYPER_PARAMS_NAME in content):
            load: Any = super().load_from_checkpoint
            part = part_for_lightning(file, checkpoint_path, cls, overrides)
            return load(part, map_location, hparams_file, True, **overrides)
        state = state_in(content, checkpoint_path, cls._kind)
        try:
            module = cls._from_settings(state, overrides)
        except TypeError:
            if not has_own_constructor:
                raise
            # This subclass chooses its own settings.
            module = cls(**overrides)
        module._adopt(state, overrides, with_position=True)
        return module

    @classmethod
    def _from_settings(cls: type[Module], state: dict[str, Any], overrides: dict[str, Any]) -> Module:
        checkpoint.require_format(state, cls._kind)
        saved = {name: value for name, value in state["settings"].items() if name not in overrides}
        return cls(**{name: checkpoint.rebuild(value, name) for name, value in saved.items()}, **overrides)

    @property
    def hparams(self) -> MutableMapping[str, Any]:
        """The settings as plain values, unless a subclass has called `save_hyperparameters`.

        Lightning also gives them to loggers. A key that the model has too is logged as `data.<key>`.
        """
        if "_hparams" not in vars(self):
            self._hparams = AttributeDict({} if self._saves_own_hparams else self._logged_settings())
        # A subclass's constructor may still need its secrets.
        public = hiding_secrets(self._hparams)
        if public is not self._hparams and not _is_being_made(self):
            self._hparams = AttributeDict(public)
        return self._hparams

    @property
    def hparams_initial(self) -> AttributeDict:
        """What loggers get. Lightning refuses a key that the model has too, so ours then becomes `data.<key>`."""
        own = hiding_secrets(super().hparams_initial)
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
        return {name: checkpoint.as_config(value, name) for name, value in self._record.saved_settings().items()}


def is_defined_in_package(cls: type) -> bool:
    return cls.__module__.startswith("speech_datamodule.")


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
