"""With mmproj.gguf, llama.cpp sees and hears as Transformers does."""

import base64
import json
import re
import shlex
import subprocess
import sys
import wave
from pathlib import Path

import codes
import families
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from runs import STAGES
from test_files import needs_llama_cpp
from test_ollama import needs_ollama, server  # noqa: F401
from test_served import serving

from benchmarks import llama_cpp, photographs
from stages.core.errors import UserError
from stages.core.formats.gguf import FILE, projector
from stages.core.model import accounting, forward
from stages.core.quant.artifact import QuantizedModel

_AUDIO = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_AUDIO |= {"subsampling_conv_channels": [128, 4], "output_proj_dims": 48}
_QWEN = {"depth": 3, "num_position_embeddings": 36}
_SMOL = {"num_hidden_layers": 2}
# Each family's changes to its tower's config, and the size of an image that nobody need resize.
TOWERS = {
    "gemma3": ({"num_hidden_layers": 2}, (32, 32)),
    "gemma4": ({"use_clipped_linears": True, "standardize": True}, (672, 912)),
    "idefics3": (_SMOL, (64, 64)),
    "smolvlm": (_SMOL, (64, 32)),
    "qwen3_vl": (_QWEN | {"deepstack_visual_indexes": [0, 2]}, (96, 96)),
    "qwen3_vl_moe": (_QWEN | {"deepstack_visual_indexes": [1]}, (96, 96)),
    "qwen3_5": (_QWEN, (96, 96)),
    "qwen3_5_moe": (_QWEN, (96, 96)),
    "mistral3": ({"image_size": 64, "num_hidden_layers": 2}, (64, 32)),
}
# llama.cpp needs a block after the last that takes a tower's inner features, and Ollama needs Gemma
# to have its real run of sliding layers.
_SLIDING = {"num_hidden_layers": 6, "layer_types": 5 * ["sliding_attention"] + ["full_attention"]}
_DEEPER = {"qwen3_vl": {"num_hidden_layers": 3}, "gemma3": _SLIDING | {"intermediate_size": 256}}
_MARKS = {"gemma3": "<start_of_image>", "gemma4": "<|image|>", "mistral3": "[IMG]"}
_QWEN_MARK = "<|vision_start|><|image_pad|><|vision_end|>"
_TEMPLATE = (
    "{% for turn in messages %}<s>{{ turn.role | capitalize }}:"
    "{% if IS_TEXT %} {{ turn.content }}{% else %}{{ GAP }}{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else 'MARK' }}{% endfor %}{% endif %}</s>{% endfor %}"
    "{{ '<s>Assistant:' if add_generation_prompt else '' }}"
)
SMOLVLM = ("idefics3", "smolvlm")


def template(family):
    """Like SmolVLM's own, one has no space before an image, and one takes only lists of parts."""
    gap = "'' if turn.content[0].type == 'image' else ' '" if family in SMOLVLM else "' '"
    is_text = "false" if family == "smolvlm" else "turn.content is string"
    mark = "<image>" if family in SMOLVLM else _MARKS.get(family, _QWEN_MARK)
    return _TEMPLATE.replace("IS_TEXT", is_text).replace("GAP", gap).replace("MARK", mark)


def seeing(folder, family, **changes):
    """Returns a checkpoint whose towers have weights large enough for each one to matter."""
    config = transformers.AutoConfig.from_pretrained(
        families.save(folder, family, **_DEEPER.get(family, {}))
    )
    config.vision_config.update(TOWERS[family][0] | changes)
    if family == "gemma4":
        config.audio_config = transformers.Gemma4AudioConfig(**_AUDIO)
    model = families.varied(transformers.AutoModelForImageTextToText.from_config(config)).float()
    for name, weight in model.base_model.state_dict().items():
        if name.startswith(("language_model", "text_model")):
            continue
        if weight.ndim == 0:  # Gemma 4's bounds, which layers with one input have in common
            weight.fill_((1.5 if "input" in name else 1.2) * (1 if "max" in name else -1.2))
        elif weight.ndim > 1:
            weight.normal_(0, 0.5 if "pos" in name[-26:] else weight[0].numel() ** -0.5)
        else:
            weight.normal_(float(name.endswith(("weight", "std_scale"))), 0.3)
    (model if family == "idefics3" else model.bfloat16()).save_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.chat_template = processor.tokenizer.chat_template = template(family)
    processor.tokenizer.pad_token = "</s>"
    processor.tokenizer.add_tokens(["\n\n"])  # as real tokenizers have it, for llama.cpp to look up
    if family == "gemma4":
        processor.image_processor.max_soft_tokens, processor.image_processor.do_resize = 280, False
    if family == "mistral3":
        processor.image_processor.size = {"longest_edge": 64}
    processor.save_pretrained(folder)
    return folder


def exported(folder, checkpoint):
    """Returns the folder of the float export, and what it leaves out."""
    export = codes.export_in(folder, "gguf-F16", checkpoint)
    projector.prepare(checkpoint, export.prepared)
    notes = accounting.settled(checkpoint, codes.write(export, QuantizedModel()), rotated=False)
    return export.folder, [name for group in notes["left_out"] for name in group["names"]]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Returns a function from a family to its export, its original and that one's processor."""
    made = {}

    def export(family):
        if family not in made:
            checkpoint = seeing(tmp_path_factory.mktemp(family), family)
            folder, left_out = exported(tmp_path_factory.mktemp("export"), checkpoint)
            assert left_out == []
            original = transformers.AutoModelForImageTextToText.from_pretrained(
                checkpoint, dtype=torch.float32
            )
            processor = transformers.AutoProcessor.from_pretrained(checkpoint)
            made[family] = folder, original.requires_grad_(False), processor
        return made[family]

    return export


def embeddings(folder, medium, width):
    target, program = medium.with_suffix(".floats"), Path(__file__).with_name("mtmd.py")
    arguments = folder / FILE, folder / projector.FILE, medium, str(width), target
    subprocess.run([sys.executable, "-IS", program, *arguments], check=True)
    return torch.from_numpy(np.fromfile(target, np.float32)).view(-1, width)


def asked(processor, image):
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "What is <__this__>?"}]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    chat = [{"role": "user", "content": parts}]
    return processor.apply_chat_template(chat, add_generation_prompt=True, **options)


@needs_llama_cpp
@pytest.mark.parametrize("family", TOWERS)
def test_llama_cpp_embeds_an_image_as_transformers_does(tmp_path, exports, family):
    folder, original, processor = exports(family)
    noise = np.random.default_rng(0).integers(0, 256, (*TOWERS[family][1][::-1], 3), np.uint8)
    (image := Image.fromarray(noise)).save(file := tmp_path / "noise.png")
    inputs = asked(processor, image)
    pixels = {key: value for key, value in inputs.items() if key.startswith(("pixel", "image"))}
    features = original.base_model.get_image_features(**pixels)
    expected = torch.cat(list(features.pooler_output)).view(-1, original.lm_head.in_features)
    expected = torch.cat([expected, *(features.get("deepstack_features") or ())], 1)
    computed = embeddings(folder, file, expected.shape[1])
    if family == "mistral3":  # A token's vector parts its two rows.
        computed = torch.cat([computed[:4], computed[5:]])
    assert computed.shape == expected.shape
    if family in SMOLVLM:  # Last comes the whole image, which each side shrinks.
        computed, expected = computed[:-4], expected[:-4]
    if family == "gemma4" and torch.allclose(computed.square().mean(1), torch.ones(1), atol=1e-3):
        # Old builds, such as 9222, norm after the projection and not before.
        expected = torch.nn.functional.rms_norm(expected, expected.shape[1:])
    assert forward.relative_error(computed, expected) < 0.01


@needs_llama_cpp
def test_llama_cpp_embeds_a_sound_as_transformers_does(tmp_path, exports):
    folder, original, processor = exports("gemma4")
    loudness = 3000 * (1.1 + np.sin(np.arange(20_000) / 900))
    samples = (np.random.default_rng(0).normal(size=20_000) * loudness).astype(np.int16)
    with wave.open(str(file := tmp_path / "noise.wav"), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(samples.tobytes())
    inputs = processor.feature_extractor([samples / 2**15], return_tensors="pt")
    features = original.base_model.get_audio_features(**inputs)
    expected = features.pooler_output[features.attention_mask]
    computed = embeddings(folder, file, expected.shape[1])
    assert forward.relative_error(computed, expected) < 0.01


@needs_llama_cpp
@pytest.mark.parametrize("family", TOWERS)
def test_llama_server_answers_about_an_image_as_transformers_does(tmp_path, exports, family):
    folder, original, processor = exports(family)
    # A gentle ramp looks alike, however it is shrunk.
    across, down = np.meshgrid(*(np.linspace(40, 200, side) for side in TOWERS[family][1]))
    image = Image.fromarray(np.stack([across, down, 255 - down], -1).astype(np.uint8))
    image.save(file := tmp_path / "ramp.png")
    address = "data:image/png;base64," + base64.b64encode(file.read_bytes()).decode()
    parts = [{"type": "image_url", "image_url": {"url": address}}]
    chat = [{"role": "user", "content": [*parts, {"type": "text", "text": "What is <__this__>?"}]}]
    options = {"max_tokens": 1, "grammar": 'root ::= "a"', "logprobs": True, "top_logprobs": 50}
    with serving(folder / FILE, "--mmproj", folder / projector.FILE, "--no-warmup") as post:
        reply = post("/v1/chat/completions", messages=chat, **options)
    inputs = asked(processor, image)
    assert reply["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
    if family != "gemma4":  # llama.cpp lets an image's tokens see later ones, as only some do.
        expected = original(**inputs).logits[0, -1].log_softmax(0)
        likeliest = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        assert max(abs(token["logprob"] - expected[token["id"]]) for token in likeliest) < 0.04


@needs_ollama
@pytest.mark.parametrize("family", ["gemma3", "idefics3", "mistral3", "qwen3_5"])
def test_the_modelfile_names_the_towers_only_where_ollama_runs_them(exports, server, family):  # noqa: F811
    (client, environment), modelfile = server, exports(family)[0] / "Modelfile"
    subprocess.run(["ollama", "create", family, "-f", modelfile], env=environment, check=True)
    abilities = client.post("/api/show", json={"model": family}).json()["capabilities"]
    assert ("vision" in abilities) == (family != "qwen3_5")
    Image.new("RGB", (64, 64), "teal").save(file := modelfile.with_name("teal.png"))
    images = [base64.b64encode(file.read_bytes()).decode()] * ("vision" in abilities)
    options = {"num_predict": 1, "num_thread": 1}
    request = {"model": family, "stream": False, "keep_alive": 0, "options": options}
    chat = [{"role": "user", "content": "Hi", "images": images}]
    assert client.post("/api/chat", json=request | {"messages": chat}).is_success


def test_a_tower_that_llama_cpp_would_compute_otherwise_is_named_as_left_out(tmp_path):
    checkpoint = seeing(tmp_path / "model", "gemma3", hidden_act="relu")
    folder, left_out = exported(tmp_path, checkpoint)
    assert left_out == ["model.multi_modal_projector.*", "model.vision_tower.*"]
    assert not (folder / projector.FILE).exists()


def test_a_checkpoint_that_does_not_say_how_images_are_prepared_is_refused(tmp_path):
    checkpoint = families.save(tmp_path, "gemma3")
    (checkpoint / "processor_config.json").write_text(json.dumps({"image_seq_length": 4}))
    with pytest.raises(UserError, match=r"processor\.save_pretrained"):
        projector.require(checkpoint)


def test_a_run_delivers_one_file_of_towers_in_each_folder(project, tmp_path):
    formats = ["gguf-Q8_0", "gguf-F16", "gguf-codes"]
    model = seeing(tmp_path / "model", "idefics3")
    project.set({"model": str(model), "export.formats": formats, "finetune.epochs": 0})
    project.set({"wwb.samples": 2, "data.samples": 4})
    project.run(*STAGES)

    assert project.read("out/gguf/mmproj.gguf") == project.read("out/gguf_codes/mmproj.gguf")
    size_mb = json.loads(project.read("metrics/eval.json"))["size_mb"]
    assert size_mb == pytest.approx(len(project.read("out/gguf/model.gguf")) / 1e6, abs=0.01)
    card = project.read("out/gguf/README.md").decode()
    assert "which goes with any of the files" in card and "no size or budget here counts" in card
    if llama_cpp.is_installed():
        Image.new("RGB", (64, 48), "teal").save(photograph := Path("out/gguf/photo.jpg").resolve())
        command = shlex.split(re.search("llama-mtmd-cli .*", card)[0])
        subprocess.run([*command, "-n", "2", "-t", "1"], cwd="out/gguf", check=True)
        rows = photographs.descriptions([photograph], 2, is_whole=True).splitlines()
        assert [row.split(" | ")[0] for row in rows[2:4]] == ["| F16", "| Q8_0"]
