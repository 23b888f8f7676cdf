"""python -m spec.run [+experiment=NAME] [key=value ...]

Torch takes over a second to import, so nothing that needs it is imported until the settings have passed their checks.
"""

import argparse
import gc
import importlib
import io
import logging
import os
import re
import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from typing import NoReturn, cast

if __name__ == "__main__" and sys.argv[1:] in (["-h"], ["--help"]):  # ahead of Hydra, which it does not need
    from spec.cli.overview import overview

    print(overview())
    sys.exit()

import hydra
from hydra.conf import HydraConf
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException
from yaml import YAMLError

from drafter.settings import DrafterSettings
from spec.cli import multirun
from spec.cli.help import help_for
from spec.cli.launch import Launch
from spec.cli.overrides import given_keys, protect, schema, unescaped, unknown_key
from spec.cli.packages import claim
from spec.cli.paths import check_paths
from spec.cli.settings import Settings
from spec.cli.task import TASKS
from spec.cli.unused import check_used
from spec.results import folder as results
from spec.results.format import JOURNAL, SUMMARY
from target.base.errors import DeviceLost, UserError, printable, suggestion
from target.base.imports import importing
from target.text import template

CLASS_KEYS = "drafter._target_ policy._target_ verify._target_ drafter.head train.head train.loss".split()
PACKAGES = "target", "drafter", "spec", "experiments"


def to_settings(config: DictConfig) -> Settings:
    """Converts Hydra's config. Merging into a fresh schema catches unknown keys from `+` and experiment files."""
    values = OmegaConf.to_container(config, resolve=False)
    settings = cast(Settings, OmegaConf.to_object(OmegaConf.merge(schema(), cast(dict, values))))
    for owner in (settings, *filter(is_dataclass, vars(settings).values())):
        vars(owner).update({name: unescaped(value) for name, value in vars(owner).items()})
    settings.stop = [unescaped(stop) for stop in settings.stop]
    return settings


def job(config: DictConfig, launch: Launch, mixed: bool) -> None:
    runtime = HydraConfig.get()
    own = [source.path for source in runtime.runtime.config_sources if source.provider == "command-line"]
    sys.path += [path for path in own if path not in sys.path]  # for a user's own classes
    if runtime.mode == RunMode.MULTIRUN:
        with keeping_tracebacks(config):
            return one_of_many(config, runtime, launch, mixed)
    try:
        with keeping_tracebacks(config):
            check_used(settings := to_settings(config), given_keys(config))
            settings.tune.wanted = not names_speculation(config)
            run_task(settings, launch)
    except UserError as error:
        launch.fail(error)
        stop(error)


@contextmanager
def keeping_tracebacks(config: DictConfig) -> Iterator[None]:
    """Prints the traceback of an exception from a user's own class, which `main` would shorten to a line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        named = [str(name) for key in CLASS_KEYS if (name := OmegaConf.select(config, key))]
        if raised_by(error, named):
            traceback.print_exception(error)
            raise UserError(f"A plug-in raised {error!r}. Its traceback is above.") from error
        raise


def raised_by(error: BaseException | None, names: Collection[str]) -> bool:
    """Returns whether an exception, or one that led to it, passed through the package of one of these classes."""
    packages = {name.replace(":", ".").partition(".")[0] for name in names} - {"spec"}
    while error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").partition(".")[0] in packages:
                return True
        error = error.__cause__ or error.__context__
    return False


def one_of_many(config: DictConfig, runtime: HydraConf, launch: Launch, mixed: bool) -> None:
    out = Path(config.out or runtime.sweep.dir).expanduser() / str(runtime.job.num)
    if not (config.task in TASKS and TASKS[config.task].trains) and not (out / JOURNAL).exists():  # those resume
        if (out / SUMMARY).exists():
            from spec.tasks.resume import differences

            if not differences(to_settings(config), out):
                return print(f"Job {runtime.job.num} has already finished.", file=sys.stderr)
        results.check_unused(out)
    with multirun.noting_failure(out, runtime.overrides.task):
        check_used(settings := to_settings(config), given_keys(config), shared=mixed)
        settings.out = str(out)
        run_task(settings, launch)


def names_speculation(config: DictConfig) -> bool:
    """Returns whether the command or its config gives a drafter or a policy, even the default one."""
    return any(
        re.match(r"\+*(drafter|policy)[=.]", key) for key in (*HydraConfig.get().overrides.task, *given_keys(config))
    )


def run_task(settings: Settings, launch: Launch) -> None:
    named = any(re.match(r"\+*drafter[=.]", override) for override in HydraConfig.get().overrides.task)
    takes_any = settings.kind.answers or settings.kind.timed or settings.kind.modelled
    settings.drafter.optional = takes_any and not named and settings.drafter == DrafterSettings()
    check_paths(settings)
    if "thinking" in settings.kind.reads.split():  # it has a chat template, whose process can start beside the imports
        template.render.start()
    with importing(lasting=True):
        from spec.cli.torchrun import run_on_ranks
        from spec.tasks.begin import begin
    run_on_ranks(launch, begin, settings)


@contextmanager
def merging(folder: Path | None) -> Iterator[None]:
    """After a multirun, even one with failed jobs, writes the table and the report of them all."""
    before = multirun.ended_jobs(folder) if folder else set()
    try:
        yield
    finally:
        if folder and multirun.ended_jobs(folder) - before:
            importlib.import_module("experiments.report.merged").write_merged(folder)
            print(printable(f"All jobs are in {folder / 'runs.csv'} and {folder / 'report.html'}"), file=sys.stderr)
    if folder and before and multirun.ended_jobs(folder) == before:
        raise results.used(folder)


def explain(error: BaseException) -> str:
    """Returns the message of a Hydra or OmegaConf error, without their internals."""
    first = str(error).strip().partition("\n")[0]
    if isinstance(error, MissingConfigException):
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        if not error.options:
            return first
        near = suggestion(name.lower(), error.options, most=3)
        return f"{group}={name} is not available.{near} Choose from: {', '.join(error.options)}."
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot parse '{error.override}'. Write a list as key=[1,2], and quote text inside it: 'stop=[\"a b\"]'."
        )
    if isinstance(error, ConfigKeyError | ConfigAttributeError):
        return str(unknown_key(str(error.full_key)))
    if isinstance(error, OmegaConfBaseException):
        return f"Bad value for {error.full_key or 'a setting'}: {first}. `task=NAME --help` describes it."
    if isinstance(cause := error.__cause__ or error.__context__, OmegaConfBaseException):
        return f"{first}\n{explain(cause)}"
    return str(error).strip()


class Printable(logging.Formatter):
    """A log formatter that keeps control characters from reaching the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def stop(problem: object) -> NoReturn:
    sys.exit(printable(f"Error: {problem}"))


def main() -> None:
    if claim(*PACKAGES, "conf"):
        os.environ["PYTHONSAFEPATH"] = "1"  # so that worker processes do not look in the working folder either
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a character must not end the run
        sys.stdout.reconfigure(errors="replace")
    handler = logging.StreamHandler()
    handler.setFormatter(Printable())
    for package in PACKAGES:
        logging.getLogger(package).addHandler(handler)
        logging.getLogger(package).setLevel(logging.INFO)
    os.environ.update(HYDRA_FULL_ERROR="1", OC_CAUSE="1")  # so that errors reach the handlers below, with their causes
    if sys.version_info >= (3, 14):  # its argparse refuses the lazy help texts of Hydra 1.3
        argparse.ArgumentParser._check_help = lambda *_: None
    ConfigStore.instance().store("schema", Settings)
    launch, mixed = Launch(), multirun.mixes_kinds(sys.argv)

    def launched_job(config: DictConfig) -> None:
        job(config, launch, mixed)

    try:
        if {"-h", "--help"} & set(sys.argv):
            return print(help_for(sys.argv[1:]), flush=True)
        folder = multirun.shared_folder(sys.argv)
        sys.argv[1:] = protect(sys.argv[1:])
        with merging(folder):
            hydra.main(str(Path(__file__).parents[1] / "conf"), "config", version_base="1.3")(launched_job)()
        launch.leave()
    except (UserError, YAMLError) as error:
        stop(error)
    except (HydraException, OmegaConfBaseException) as error:
        stop(explain(error))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, (MemoryError, getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError))):
            stop(f"out of memory ({str(error)[:120]}). Lower `context` or `prefill_chunk`, or see task=plan.")
        if "CUDA" not in str(error):  # torch, Triton and NCCL share no type for the driver's errors
            raise
        stop(DeviceLost.of(error))
    except BrokenPipeError:
        os._exit(1)
    except OSError as error:
        stop(f"{error}. Check that path, its permissions and the free space.")
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    try:
        main()
    finally:
        # Frozen objects spare the interpreter several searches for cycles. But Triton reports its own as leaks.
        gc.unfreeze() if "triton" in sys.modules else gc.freeze()
