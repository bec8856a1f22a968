"""Random Hadamard rotations of any order, from Paley's two constructions and Sylvester's."""

import math

import torch
from torch import Tensor

_TWO = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64)


def random(order: int, generator: torch.Generator) -> Tensor:
    """Returns an orthogonal matrix in fp64, with random signs and a random order of its columns.

    All its entries have one size if these constructions reach `order`. If not, the largest divisor
    that they do reach is filled up with a random orthogonal matrix.
    """
    divisors = (size for size in range(order, 0, -1) if order % size == 0)
    core = next(matrix for matrix in map(_hadamard, divisors) if matrix is not None)
    rest = order // len(core)
    filler = torch.linalg.qr(torch.randn(rest, rest, generator=generator, dtype=torch.float64)).Q
    matrix = torch.kron(core / math.sqrt(len(core)), filler.contiguous())
    signs = 2 * torch.randint(2, (order, 1), generator=generator) - 1
    return (signs * matrix)[:, torch.randperm(order, generator=generator)]


def _hadamard(order: int) -> Tensor | None:
    """With entries of 1 and -1."""
    if order == 1:
        return torch.ones(1, 1, dtype=torch.float64)
    if order % 2:
        return None
    if (half := _hadamard(order // 2)) is not None:
        return torch.kron(_TWO, half)
    if order % 4 == 0 and _is_prime(order - 1):
        return _conference(order - 1) + torch.eye(order)
    if order % 8 == 4 and _is_prime(order // 2 - 1):
        for_zeros = torch.tensor([[1.0, -1.0], [-1.0, -1.0]])
        diagonal = torch.kron(torch.eye(order // 2), for_zeros)
        return torch.kron(_conference(order // 2 - 1), _TWO) + diagonal
    return None


def _conference(prime: int) -> Tensor:
    """Of order `prime + 1`: 0 on the diagonal, and 1 where a difference is a square, else -1."""
    numbers = torch.arange(prime)
    character = -torch.ones(prime, dtype=torch.float64)
    character[numbers.square() % prime] = 1
    matrix = torch.ones(prime + 1, prime + 1, dtype=torch.float64)
    matrix[1:, 0] = character[-1]
    matrix[1:, 1:] = character[(numbers[:, None] - numbers) % prime]
    return matrix.fill_diagonal_(0)


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % factor for factor in range(2, math.isqrt(number) + 1))
