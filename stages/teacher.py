"""Caches the teacher's last hidden states and its head. After an interruption it goes on."""

from functools import partial

from stages.core import params, paths, running
from stages.core.data import examples
from stages.core.pipeline import artifacts, checks, pins

PARAMS = "runtime teacher run.needs_teacher run.has_other_teacher finetune.processes"


def main() -> None:
    inputs = running.inputs()
    p = params.load()
    if not p.run.needs_teacher:
        artifacts.write_manifest(paths.TEACHER, enabled=False)
        artifacts.write_manifest(paths.TEACHER_TEST, enabled=False)
        return
    checkpoint = pins.fetch(pins.read(paths.TEACHER_PIN))
    wanted = {paths.TEACHER: ["train", "validation"], paths.TEACHER_TEST: []}
    if p.run.has_other_teacher:  # `references` runs the float `model`.
        wanted[paths.TEACHER_TEST] = ["test"]
    folders = {f: {n: examples.read(paths.TOKENS, n) for n in names} for f, names in wanted.items()}
    positions = sum(int(part.scored.sum()) for parts in folders.values() for part in parts.values())
    written = checks.used_disk(paths.checkpoints() / inputs.fingerprint())
    checks.require_room_for_teacher(checkpoint, positions, written)

    from stages.core.pipeline import torchrun
    from stages.core.train import teacher_pass

    work = partial(teacher_pass.run, checkpoint, folders, p.teacher, inputs=inputs)
    torchrun.run("teacher", work, p.finetune.processes, False, p.runtime)


if __name__ == "__main__":
    running.run(
        main,
        "Lower teacher.batch_size or data.seqlen, or on several GPUs set teacher.sharding to fsdp.",
    )
