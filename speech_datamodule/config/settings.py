"""The base of each DataModule's config: its arguments, each declared once with its type, default, meaning and marks.

The signature, the docstring, the YAML, the reference and what a checkpoint saves and compares all come from here.
"""

import dataclasses
import enum
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar, get_args

from speech_datamodule.config.options import OUR_NAMES, checked, suggestion
from speech_datamodule.util.errors import FixedSettingError, UnknownArgumentError

Given = TypeVar("Given")
Held = TypeVar("Held")
AnyConfig = TypeVar("AnyConfig", bound="Config")
# An option group may also be given as a mapping of its options.
Group = Mapping[str, Any] | None


class Mark(enum.Flag):
    """What is special about a setting. One with no mark is saved, and must be the same at a resume."""

    NONE = 0
    # It changes where or how the work is done, and not its result.
    UNSAVED = enum.auto()
    # It is saved, but may change at a resume. The data that it leads to is compared instead.
    FREE = enum.auto()
    # It only says where an asset comes from. The checkpoint holds the asset, so it may change too.
    ASSET_SOURCE = enum.auto()
    # It may hold a user's own object, whose attributes are compared.
    COMPONENT = enum.auto()
    # It decides the values of the model's input, so evaluation must keep the checkpoint's.
    SIGNAL = enum.auto()
    # It decides what the model is asked. Evaluation keeps the checkpoint's, unless from_checkpoint was given another.
    REQUEST = enum.auto()
    # It says which rows are trained on, or where their audio is.
    SOURCE = enum.auto()
    # It says how to reach the data. Today's value is used to rebuild an earlier part of a run.
    PLACE = enum.auto()
    # It may differ between the machines of one job.
    BY_NODE = enum.auto()
    # It is not an attribute of the DataModule, since it may be secret or a subclass may want the name.
    HIDDEN = enum.auto()
    ASSIGNABLE = enum.auto()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setting(Generic[Given, Held]):
    """One argument. Users give a `Given`, and the config holds it as a `Held`."""

    default: Any
    description: str = ""
    marks: Mark = Mark.NONE
    # Makes the held value. Without it, the given value is only checked against its type.
    convert: Callable[[Any], Any] | None = None
    # Makes what a checkpoint saves, where that is not the held value.
    saved_as: Callable[[Any], Any] | None = None
    # The name of the asset that it is made into.
    asset: str | None = None
    # Only these of its keys decide the model's input in evaluation.
    signal_keys: tuple[str, ...] = ()
    is_argument: bool = True
    is_positional: bool = False
    hint: Any = Any

    if TYPE_CHECKING:
        # Editors and mypy take the two types from these.
        def __get__(self, config: object, owner: type) -> Held: ...
        def __set__(self, config: object, value: Given) -> None: ...

    def held(self, name: str, given: Any) -> Any:
        if self.convert:
            return self.convert(given)
        return checked(f"data.{name}", given, self.hint)


# A setting that is held as it is given.
Plain = Setting[Given, Given]


def setting(description: str, *, default: Any = inspect.Parameter.empty, kw_only: bool = True, **options: Any) -> Any:
    """Declares an argument. `options` are the fields of `Setting`."""
    return Setting(description=description, default=default, is_positional=not kw_only, **options)


def fixed(*, default: Any, init: Literal[False] = False) -> Any:
    """Declares that a config has no such argument, and always holds this value."""
    return Setting(default=default, is_argument=init)


def as_given(value: Any) -> Any:
    """For a setting that `resolve` checks, since it depends on others."""
    return value


if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    @dataclass_transform(kw_only_default=True, field_specifiers=(setting, fixed))
    class _WithTypedArguments: ...
else:
    _WithTypedArguments = object


class Config(_WithTypedArguments):
    """Checks and holds a DataModule's arguments. `given` has them as they were written, with any credentials."""

    # The DataModule's name in messages and checkpoints. A user's subclass keeps it.
    kind: ClassVar[str]
    # The arguments, with the parents' first.
    settings: ClassVar[dict[str, Setting[Any, Any]]] = {}
    _declared: ClassVar[dict[str, Setting[Any, Any]]] = {}

    def __init_subclass__(cls) -> None:
        cls._declared = {}
        for parent in reversed(cls.__mro__):
            for name, hint in inspect.get_annotations(parent).items():
                declared = vars(parent).get(name)
                if isinstance(declared, Setting):
                    cls._declared[name] = dataclasses.replace(declared, hint=get_args(hint)[0])
        cls.settings = {name: one for name, one in cls._declared.items() if one.is_argument}

    def __init__(self, *positional: Any, **named: Any) -> None:
        for name in named:
            if name not in self.settings:
                raise UnknownArgumentError(
                    f"{self.kind} has no argument {name!r} (data.{name} in a config). {self._hint_for(name)}"
                    "docs/configuration.md lists the keys."
                )
        arguments = self.signature().bind(*positional, **named)
        arguments.apply_defaults()
        self.given: dict[str, Any] = dict(arguments.arguments)
        for name, declared in self._declared.items():
            self.hold(name, declared.held(name, self.given[name]) if declared.is_argument else declared.default)
        self.resolve()

    def resolve(self) -> None:
        """Converts the settings that depend on others, and refuses those that do not go together."""

    def hold(self, name: str, value: Any) -> None:
        """Only for `resolve`."""
        vars(self)[name] = value

    def __setattr__(self, name: str, value: Any) -> None:
        declared = self._declared.get(name)
        if declared is None:
            self.hold(name, value)
        elif Mark.ASSIGNABLE in declared.marks:
            self.hold(name, declared.held(name, value))
            self.given[name] = value
        else:
            raise FixedSettingError(
                f"data.{name} cannot be changed once the DataModule is made, since plans and loaders follow from "
                f"it. Make a new {self.kind}({name}=...), or in a subclass give it to super().__init__."
            )

    def replace(self: AnyConfig, **changes: Any) -> AnyConfig:
        return type(self)(**self.given | changes)

    def values(self, *, only: Mark = Mark.NONE, without: Mark = Mark.NONE) -> dict[str, Any]:
        """Returns the arguments that have all the marks in `only` and none in `without`, as a checkpoint needs them."""
        values = {}
        for name, declared in self.settings.items():
            if only in declared.marks and not without & declared.marks:
                value = getattr(self, name)
                values[name] = declared.saved_as(value) if declared.saved_as else value
        return values

    @classmethod
    def names(cls, mark: Mark) -> list[str]:
        return [name for name, declared in cls.settings.items() if mark in declared.marks]

    @classmethod
    def signature(cls) -> inspect.Signature:
        parameters = []
        for name, declared in sorted(cls.settings.items(), key=lambda item: not item[1].is_positional):
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if declared.is_positional else inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, kind, default=declared.default, annotation=declared.hint))
        return inspect.Signature(parameters, return_annotation=None)

    def _hint_for(self, unknown: str) -> str:
        """Shows where an option such as `num_workers` belongs, or else suggests the nearest argument."""
        option = OUR_NAMES.get(unknown, unknown)
        places = []
        for name, declared in self.settings.items():
            if any(option in getattr(kind, "__dataclass_fields__", ()) for kind in get_args(declared.hint)):
                places.append(f'{name}={{"{option}": ...}}')
        if places:
            return f"Did you mean {' or '.join(places)}? "
        return suggestion(unknown, self.settings)
