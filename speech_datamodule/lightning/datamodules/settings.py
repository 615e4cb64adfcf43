"""A DataModule's settings: they are fixed once it is made, given to loggers, and read back from checkpoints."""

import copy
import inspect
import textwrap
from collections.abc import Callable, Mapping, MutableMapping
from typing import IO, TYPE_CHECKING, Any, ClassVar, Concatenate, ParamSpec, TypeVar, cast

from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import LightningDataModule

from speech_datamodule.config.options import PathLike
from speech_datamodule.config.settings import Mark
from speech_datamodule.lightning.trainer_loop import TrainerLoop
from speech_datamodule.loader.past import saved_arguments
from speech_datamodule.loader.run import Run
from speech_datamodule.pipeline.pipeline import Pipeline, PipelineConfig
from speech_datamodule.state import checkpoint
from speech_datamodule.state.checkpoint_files import (
    part_for_lightning,
    read_plain,
    state_in,
    with_tied_remote,
)
from speech_datamodule.state.secrets import hiding_secrets

Module = TypeVar("Module", bound="ConfiguredDataModule")
Arguments = ParamSpec("Arguments")

_ENTRY = textwrap.TextWrapper(116, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False)


def takes(
    make_config: Callable[Arguments, PipelineConfig],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, Arguments], None]]:
    """Gives a constructor its config's signature, for Python, type checkers and LightningCLI.

    Jedi ignores this. It finds the arguments only if the constructor itself passes `**named` to the config.
    """
    config_class = cast(type[PipelineConfig], make_config)
    signature = config_class.signature()
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)

    def decorate(constructor: Callable[..., None]) -> Any:
        constructor.__annotations__ = {name: one.annotation for name, one in signature.parameters.items()}
        vars(constructor)["__signature__"] = signature.replace(parameters=[own, *signature.parameters.values()])
        vars(constructor)["config_class"] = config_class
        return constructor

    return decorate


def pipeline_of(module: "ConfiguredDataModule") -> Pipeline:
    """Gives the tools and recipes a DataModule's pipeline. As a method, it would be part of the public interface."""
    return module._run.pipeline


def run_of(module: "ConfiguredDataModule") -> Run:
    return module._run


def with_settings(module: Module, changed: Mapping[str, Any]) -> Module:
    """A copy that keeps the module's class, attributes and assets, and has no position in training."""
    other = copy.copy(module)
    other.trainer = None
    other._connect(module._pipeline.config.replace(**changed))
    other._pipeline.assets.values |= module._pipeline.assets.values
    return other


class ConfiguredDataModule(LightningDataModule):
    """A subclass's constructor `takes` its config. Its docstring is given the config's arguments."""

    _config_class: ClassVar[type[PipelineConfig]]
    _saves_own_hparams = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        config_class = getattr(vars(cls).get("__init__"), "config_class", None)
        if config_class is None:
            return
        cls._config_class = config_class
        # Python drops docstrings under -OO.
        start, heading, example = inspect.cleandoc(cls.__doc__ or "").partition("\n\nExample:")
        names = config_class.signature().parameters
        entries = [_ENTRY.fill(f"{name}: {config_class.settings[name].description}") for name in names]
        cls.__doc__ = "\n".join([start, "", "Args:", *entries]) + heading + example

    def __init__(self, config: PipelineConfig) -> None:
        super().__init__()
        self._log_hyperparams = self._log_hyperparams or not self._saves_own_hparams
        self._connect(config)

    def _connect(self, config: PipelineConfig) -> None:
        self._pipeline = config.make_pipeline()
        self._run = Run(self._pipeline, owner=self)
        self._loop = TrainerLoop(self, self._run)
        self._run.loop = self._loop
        vars(self).update({name: getattr(config, name) for name in config.settings if self._is_attribute(name)})
        vars(self).setdefault("root", config.paths.root)

    def _is_attribute(self, name: str) -> bool:
        marks = self._config_class.settings[name].marks
        return not marks & (Mark.HIDDEN | Mark.ASSET_SOURCE) and not isinstance(
            getattr(type(self), name, None), property
        )

    def __setattr__(self, name: str, value: Any) -> None:
        is_setting = "_pipeline" in vars(self) and name in self._config_class.settings
        # A subclass may keep something of its own under a name that is no attribute of ours.
        if is_setting and (self._is_attribute(name) or "_config_class" in vars(type(self))):
            setattr(self._pipeline.config, name, value)
            value = getattr(self._pipeline.config, name)
        super().__setattr__(name, value)

    if TYPE_CHECKING:
        # The settings can be read as attributes.
        def __getattr__(self, name: str) -> Any: ...

    @classmethod
    def from_checkpoint(cls: type[Module], path: PathLike, **overrides: Any) -> Module:
        """Makes the DataModule that wrote a checkpoint, with its settings and assets.

        It needs no corpus and no cache until you ask for batches.

        Args:
            path: The checkpoint's path or URL. It may be the folder of a sharded checkpoint. No weights are read.
            **overrides: Arguments that replace the saved ones, such as `predict`. Objects and functions of your own
                must be passed again. Another tokenizer, other statistics or other labels are refused, and so is
                evaluation with other features.
        """
        overrides = with_tied_remote(path, overrides)
        state = state_in(read_plain(path, overrides.get("remote")), path, cls._config_class.kind)
        module = cls._made_from(state, overrides)
        module._run.adopt(state, overrides, with_position=False)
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
        content = read_plain(checkpoint_path, overrides.get("remote"))
        has_own_constructor = not hasattr(cls.__init__, "config_class")
        if hparams_file or (has_own_constructor and cls.CHECKPOINT_HYPER_PARAMS_NAME in content):
            load: Any = super().load_from_checkpoint
            part = part_for_lightning(checkpoint_path, cls, overrides)
            return load(part, map_location, hparams_file, True, **overrides)
        state = state_in(content, checkpoint_path, cls._config_class.kind)
        try:
            module = cls._made_from(state, overrides)
        except TypeError:
            if not has_own_constructor:
                raise
            # This subclass chooses its own settings.
            module = cls(**overrides)
        module._run.adopt(state, overrides, with_position=True)
        return module

    @property
    def hparams(self) -> MutableMapping[str, Any]:
        """The settings as plain values, unless a subclass has called `save_hyperparameters`.

        Lightning also gives them to loggers. A key that the model has too is logged as `data.<key>`.
        """
        if "_hparams" not in vars(self):
            self._hparams = AttributeDict({} if self._saves_own_hparams else self._logged_settings())
        # A subclass may need its secrets until a Trainer has it, which saves these in checkpoints.
        if vars(self).get("trainer") is not None:
            public = hiding_secrets(self._hparams)
            if public is not self._hparams:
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

    @classmethod
    def _made_from(cls: type[Module], state: dict[str, Any], overrides: dict[str, Any]) -> Module:
        return cls(**saved_arguments(cls._config_class, state, overrides))

    def _logged_settings(self) -> dict[str, Any]:
        return {name: checkpoint.as_config(value, name) for name, value in self._run.record.saved_settings().items()}
