"""Opens the runtime that settings name."""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow_federated as tff

from tff_adaptive.runtime import local, process, ray, stock
from tff_adaptive.runtime.native import libraries
from tff_adaptive.runtime.settings import RuntimeSettings
from tff_adaptive.secagg.session import Bounds


def prepare(settings: RuntimeSettings) -> None:
    """Does what must or can be done before the model is built."""
    process.configure_tensorflow()
    if settings.native_kernels and settings.runtime != "tff":
        libraries.compile_ahead()


@contextlib.contextmanager
def running_on(
    settings: RuntimeSettings, bounds: Bounds, say: Callable[[str], None]
) -> Iterator[None]:
    """Runs the block's TFF computations on the chosen runtime, and then puts the old one back."""
    with contextlib.ExitStack() as stack:
        if settings.runtime == "tff":
            say(stock.WARNING)
            context = stack.enter_context(stock.stock_context())
        else:
            workers = stack.enter_context(_workers(settings, say))
            masks = None if settings.skip_masks else bounds
            context = local.ExecutionContext(workers, masks, settings.native_kernels, say)
        stack.enter_context(tff.framework.get_context_stack().install(context))
        yield


@contextlib.contextmanager
def _workers(settings: RuntimeSettings, say: Callable[[str], None]) -> Iterator[local.Workers]:
    if settings.runtime == "local":
        yield local.Threads(settings.workers)
        return
    ray.check_installed()
    from tff_adaptive.runtime.ray.connection import connected
    from tff_adaptive.runtime.ray.pool import RayWorkers

    with (
        connected(settings.ray_address, settings.workers),
        contextlib.closing(RayWorkers(settings.workers, say)) as workers,
    ):
        yield workers
