"""The first screen of --help. It imports no torch, so that it answers at once."""

from spec.cli.task import TASKS

FIRST_COMMANDS = {
    'prompt="Why is the sky blue?"': "a small model, with speculation",
    "task=chat target.path=MODEL": "a folder, GGUF file or hub id",
    "task=adapt target.path=MODEL": "makes a drafter for it",
    "task=tune target.path=MODEL": "finds its fastest settings",
    "+experiment=glm_dspark": "the main job, with its chart",
}


def overview() -> str:
    return "\n".join(
        [
            "Usage: python -m spec.run [task=NAME] [+experiment=NAME] [key=value ...]",
            "",
            *(f"  {command:<32}# {purpose}" for command, purpose in FIRST_COMMANDS.items()),
            "",
            *(f"  task={name:<10}{task.summary}" for name, task in TASKS.items()),
            "",
            "`task=NAME --help` describes that task's settings. The default task is generate.",
            "`--cfg job` prints their values, and `--hydra-help` lists the other flags.",
        ]
    )
