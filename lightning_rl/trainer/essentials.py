"""Lightning hooks that do their work even if a subclass's override does not call `super()`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

Method = TypeVar("Method", bound=Callable[..., Any])


def essential(method: Method) -> Method:
    """Mark a hook of a `KeepsEssentials`: if an override does not reach it, it runs after the override."""

    @functools.wraps(method)
    def hook(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        self.__dict__.setdefault("_rl_reached", set()).add(method.__name__)
        return result

    hook.essential = hook  # type: ignore[attr-defined]
    return hook  # type: ignore[return-value]


def _completed(override: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(override)
    def completed(self: Any, *args: Any, **kwargs: Any) -> Any:
        reached = self.__dict__.setdefault("_rl_reached", set())
        reached.discard(hook.__name__)
        result = override(self, *args, **kwargs)
        if hook.__name__ not in reached:
            hook(self, *args, **kwargs)
        return result

    completed.essential = hook  # type: ignore[attr-defined]
    return completed


class KeepsEssentials:
    """Lightning's own hooks are empty, so its users override them without `super()`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        methods = (method for base in cls.__mro__ for method in vars(base).values())
        hooks = {method.essential for method in methods if "essential" in getattr(method, "__dict__", ())}
        for hook in hooks:
            if not hasattr(override := getattr(cls, hook.__name__), "essential"):
                setattr(cls, hook.__name__, _completed(override, hook))
