"""Compares Tilewright with Triton under torch.compile, on the models of `torch_compile.py`.

    python benchmarks/compare_training.py gpt2 resnet18 llama

Each compiler has a process of its own. They take turns, so that only one uses the machine while it is measured.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

SCRIPT = str(Path(__file__).with_name("torch_compile.py"))
COMMANDS = {"tilewright": [sys.executable, "-m", "tilewright", "run", SCRIPT], "triton": [sys.executable, SCRIPT]}


class Trainer:
    def __init__(self, command: list[str], model: str) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen([*command, model, "--paced"], stdin=pipe, stdout=pipe, text=True)
        self.results: dict[str, Any] = {}

    def wait(self) -> None:
        """Returns when the process wants its next turn, or has ended well."""
        for line in self.process.stdout or ():
            if line == "waiting\n":
                return
            if line.startswith("{"):
                self.results = json.loads(line)
        if self.process.wait() or not self.results:
            sys.exit(f"{self.process.args!r} failed")

    def take_turn(self) -> None:
        print(file=self.process.stdin, flush=True)
        self.wait()


def main(models: list[str]) -> None:
    pairs = {model: [Trainer(command, model) for command in COMMANDS.values()] for model in models}
    for pair in pairs.values():
        for trainer in pair:
            trainer.wait()
    for model, (ours, theirs) in pairs.items():
        while not ours.results:
            ours.take_turn()
            theirs.take_turn()
        for name, trainer in zip(COMMANDS, (ours, theirs), strict=True):
            print(name, json.dumps(trainer.results))
            trainer.results["step_ms"] = statistics.median(trainer.results["step_ms"])
        ratios = {key: theirs.results[key] / ours.results[key] for key in ("cold_s", "step_ms", "kernels_ms")}
        print(model, "Triton's time over ours:", *(f"{key} {ratio:.3f}" for key, ratio in ratios.items()), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
