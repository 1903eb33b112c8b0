"""Refusing the few attribute names that a subclass cannot use, by name and at once."""

from typing import Any, ClassVar

from torch import nn

from lightning_rl.errors import ConfigError
from lightning_rl.trainer.private_lightning import HOOK_NAME

_UNSET = object()


class ReservesNames:
    """A class that lists `reserved=` among its bases keeps those attributes, and its own public methods.

    A method can still be overridden, in a subclass or by assigning a function.
    """

    _rl_reserved: ClassVar[frozenset[str]]
    _rl_methods: ClassVar[frozenset[str]]
    _rl_base: ClassVar[str]

    def __init_subclass__(cls, reserved: tuple[str, ...] = (), **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if reserved:
            methods = {name for name in vars(cls) if callable(getattr(cls, name)) and name[0] != "_"}
            cls._rl_reserved, cls._rl_methods = frozenset(reserved), frozenset(methods)
            cls._rl_base = cls.__name__
        elif taken := cls._rl_reserved.intersection(vars(cls)):
            raise cls._rl_refusal(min(taken))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == HOOK_NAME:  # The checks here and in `nn.Module` add up when a cycle is a single frame.
            self.__dict__[name] = value
        elif name in self._rl_reserved:
            if vars(self).get(name, _UNSET) is not value:
                raise self._rl_refusal(name)
        elif name in self._rl_methods and (isinstance(value, nn.Module) or not callable(value)):
            raise self._rl_refusal(name)
        else:
            super().__setattr__(name, value)

    @classmethod
    def _rl_refusal(cls, name: str) -> ConfigError:
        kind = "a method of" if name in cls._rl_methods else "reserved by"
        return ConfigError(
            f"{cls.__name__} cannot set {name}, which is {kind} {cls._rl_base}. Use another name."
        )
