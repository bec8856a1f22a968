"""A tiny student with its objective, and the comparison of gradients."""

import tiny
import torch

from benchmarks import in_memory
from stages.core.data import batches
from stages.core.model import devices, forward, heads, loading
from stages.core.teacher.cache import HiddenStates
from stages.core.train import objectives
from stages.core.train.objectives import TokenObjective
from stages.core.train.student import Student

CPU = torch.device("cpu")


def student_and_task(architecture, data, settings, where=devices.CPU, on_the_fly=False):
    """A student whose adapters are far from 0, so that every tensor has a gradient."""
    teacher = tiny.model(architecture)
    everything = batches.collate(data, range(len(data)), CPU)
    targets = HiddenStates(
        forward.hidden_states(teacher, everything).numpy(), data.scored_offsets()
    )
    compressed = in_memory.compress(tiny.model(architecture), data, settings)
    torch.manual_seed(1)
    for name, layout in compressed.layouts.items():
        if layout.trainable:
            compressed.quantizers[name].lora_B.data.normal_(std=0.02)
    student = Student(
        loading.with_linear_layers(tiny.model(architecture)),
        compressed,
        where,
        on_the_fly=on_the_fly,
    )
    objective = objectives.Distillation(
        heads.verified(student.model, everything), heads.verified(teacher, everything), targets
    )
    return student, TokenObjective(data, objective)


def gradients(student):
    tensors = student.compressed.tensors()
    return {key: tensor.grad for key, tensor in tensors.items() if tensor.requires_grad}


def assert_same(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for key, gradient in expected.items():
        assert (found[key] - gradient).norm() <= tolerance * gradient.norm(), key
