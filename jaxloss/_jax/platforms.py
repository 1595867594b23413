"""Select code by the platform that a program is compiled for, tracing one branch if that is known."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Literal

from jax import lax

type Platform = Literal["cpu", "cuda", "other"]
PLATFORMS: tuple[Platform, ...] = ("cpu", "cuda", "other")

_target_platform: ContextVar[Platform | None] = ContextVar("target_platform", default=None)


def get_target_platform() -> Platform | None:
    return _target_platform.get()


@contextlib.contextmanager
def assume_platform(platform: Platform | None) -> Iterator[None]:
    """Code that is traced in this context must be compiled only for `platform`. None means any."""
    token = _target_platform.set(platform)
    try:
        yield
    finally:
        _target_platform.reset(token)


def dispatch_on_platform[Result](default: Callable[[], Result], **branches: Callable[[], Result]) -> Result:
    """`lax.platform_dependent`, without the branches that the target platform rules out."""
    platform = get_target_platform()
    if platform == "other":
        branches = {name: branch for name, branch in branches.items() if name not in PLATFORMS}
    elif platform is not None:
        return branches.get(platform, default)()
    return lax.platform_dependent(default=default, **branches) if branches else default()


def call_with_platform[Result](function: Callable[[Platform], Result]) -> Result:
    """`function(platform)` for the target platform. If that is unknown, it is traced for each."""

    def trace_branch(platform: Platform) -> Result:
        with assume_platform(platform):
            return function(platform)

    cpu, cuda, other = (partial(trace_branch, platform) for platform in PLATFORMS)
    return dispatch_on_platform(other, cpu=cpu, cuda=cuda)
