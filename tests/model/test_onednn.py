import pytest
import tiny
import torch

from stages.core.data.readers import prompt_files
from stages.core.model import generation, loading, onednn

PROMPTS = prompt_files.read(tiny.ROOT / "data/eval_prompts.txt", 5)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_prepacked_weights_give_the_same_logits_and_answers(architecture):
    def model():
        made = loading.with_linear_layers(tiny.model(architecture))
        for name, weight in made.named_parameters():
            if name.endswith("bias"):
                weight.normal_(std=0.1)
        return made

    plain, fast, tokens = model(), model(), torch.arange(5, 45)[None]
    onednn.prepack(fast)
    torch.testing.assert_close(fast(tokens).logits, plain(tokens).logits, rtol=0, atol=1e-4)
    actual, expected = (
        generation.answer(m, tiny.tokenizer(), PROMPTS, 8, 3) for m in (fast, plain)
    )
    assert actual == expected


def test_a_large_product_and_its_gradients_are_torchs():
    torch.manual_seed(0)
    parts = [torch.randn(shape, requires_grad=True) for shape in [(3, 100, 256), (300, 256), 300]]
    actual, expected = onednn.linear(*parts), torch.nn.functional.linear(*parts)
    gradients = (torch.autograd.grad(out.square().mean(), parts) for out in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(*gradients)
