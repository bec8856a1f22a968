"""Saves what llama.cpp's libmtmd makes of an image or a sound, which none of its programs prints.

It is a program of its own, since that library and torch each bring an OpenMP.
"""

import shutil
import sys
from ctypes import CDLL, Structure, byref, c_bool, c_char_p, c_int, c_uint64, c_void_p, string_at
from pathlib import Path


class Defaults(Structure):
    """Room for a struct of parameters that is only handed back."""

    _fields_ = (("words", c_uint64 * 32),)


class Text(Structure):
    _fields_ = (("text", c_char_p), ("add_special", c_bool), ("parse_special", c_bool))


class Pointer(c_void_p):
    """Unlike its base, ctypes does not turn it into an int."""


def main(model_file, projector_file, medium_file, width, target):
    prefix = Path(shutil.which("llama-mtmd-cli")).resolve().parents[1]
    library = CDLL(next(prefix.rglob("libmtmd.so")))

    def call(name, *arguments, returns=Pointer):
        function = getattr(library, name)
        function.restype = returns
        result = function(*arguments)
        assert result if returns is Pointer else True, name
        return result

    call("llama_backend_init", returns=None)
    defaults = call("llama_model_default_params", returns=Defaults)
    model = call("llama_model_load_from_file", model_file.encode(), defaults)
    defaults = call("mtmd_context_params_default", returns=Defaults)
    context = call("mtmd_init_from_file", projector_file.encode(), model, defaults)
    medium = call("mtmd_helper_bitmap_init_from_file", context, medium_file.encode())
    text, chunks = Text(b"<__media__>", False, True), call("mtmd_input_chunks_init")
    given = context, chunks, byref(text), byref(medium), c_uint64(1)
    assert not call("mtmd_tokenize", *given, returns=c_int)
    with Path(target).open("wb") as floats:
        for number in range(call("mtmd_input_chunks_size", chunks, returns=c_int)):
            chunk = call("mtmd_input_chunks_get", chunks, c_uint64(number))
            if call("mtmd_input_chunk_get_type", chunk, returns=c_int):  # 0 is text
                assert not call("mtmd_encode_chunk", context, chunk, returns=c_int)
                size = 4 * int(width) * call("mtmd_input_chunk_get_n_tokens", chunk, returns=c_int)
                floats.write(string_at(call("mtmd_get_output_embd", context), size))


if __name__ == "__main__":
    main(*sys.argv[1:])
