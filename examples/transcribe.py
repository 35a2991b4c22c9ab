"""Transcribe English speech with a quantized Whisper, whose attention cache stays on the GPU.

    python examples/transcribe.py speech.wav --beside-onnxruntime

Needs huggingface_hub, soundfile, soxr and transformers. The first run downloads the model (41 MB).
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import qdq_ep

MODEL = "Xenova/whisper-tiny"
FILES = "onnx/encoder_model_quantized.onnx", "onnx/decoder_model_merged_quantized.onnx"
PROMPT = "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"
MOST_TOKENS = 224


class Whisper:
    """It uses only onnxruntime's API, so the sessions may be onnxruntime's own. `device` holds the cache."""

    def __init__(self, encoder: Any, decoder: Any, device: str) -> None:
        self.encoder, self.decoder, self._device = encoder, decoder, device
        self._pasts = [arg for arg in decoder.get_inputs() if arg.name.startswith("past_key_values")]
        self._binding = decoder.io_binding()

    def listen(self, features: np.ndarray) -> None:
        """Start on the log-mel features of up to 30 s."""
        binding = self.encoder.io_binding()
        binding.bind_cpu_input("input_features", features)
        binding.bind_output("last_hidden_state", self._device)
        self.encoder.run_with_iobinding(binding)
        self._binding.bind_ortvalue_input("encoder_hidden_states", binding.get_outputs()[0])
        for past in self._pasts:
            self._binding.bind_cpu_input(past.name, np.zeros((1, past.shape[1], 0, past.shape[3]), np.float32))
        self._has_cache = False

    def step(self, tokens: Sequence[int]) -> np.ndarray:
        """The logits of the token after these. Only the first step computes the keys and values of the sound."""
        binding = self._binding
        renewed = [past.name for past in self._pasts if ".decoder." in past.name or not self._has_cache]
        binding.bind_cpu_input("input_ids", np.array([tokens], np.int64))
        binding.bind_cpu_input("use_cache_branch", np.array([self._has_cache]))
        binding.clear_binding_outputs()
        binding.bind_output("logits")
        for name in renewed:
            binding.bind_output(name.replace("past_key_values", "present"), self._device)
        self.decoder.run_with_iobinding(binding)
        logits, *presents = binding.get_outputs()
        for name, present in zip(renewed, presents):
            binding.bind_ortvalue_input(name, present)
        self._has_cache = True
        return logits.numpy()[0, -1]

    def transcribe(self, features: np.ndarray, prompt: Sequence[int], end: int, barred: Sequence[int]) -> list[int]:
        """Greedy decoding."""
        self.listen(features)
        tokens: list[int] = []
        while len(tokens) < MOST_TOKENS:
            logits = self.step(tokens[-1:] or prompt).copy()
            logits[barred] = -np.inf
            if (token := int(logits.argmax())) == end:
                break
            tokens.append(token)
        return tokens


def main() -> None:
    import soundfile
    import soxr
    from huggingface_hub import hf_hub_download
    from transformers import WhisperProcessor

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("audio", type=Path)
    parser.add_argument("--placement", choices=["auto", "all", "qdq"], default="auto")
    parser.add_argument("--beside-onnxruntime", action="store_true", help="print its transcript too")
    arguments = parser.parse_args()
    try:
        sound, rate = soundfile.read(arguments.audio, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        parser.error(str(error))

    processor: Any = WhisperProcessor.from_pretrained(MODEL)
    extractor, tokenizer = processor.feature_extractor, processor.tokenizer
    sound = soxr.resample(sound.mean(axis=1), rate, extractor.sampling_rate)
    pieces = [sound[start : start + extractor.n_samples] for start in range(0, len(sound), extractor.n_samples)]
    features = [extractor(piece, sampling_rate=extractor.sampling_rate).input_features for piece in pieces]
    barred = json.loads(Path(hf_hub_download(MODEL, "generation_config.json")).read_bytes())["suppress_tokens"]
    prompt, paths = tokenizer.convert_tokens_to_ids(PROMPT), [hf_hub_download(MODEL, file) for file in FILES]

    def transcript(whisper: Whisper) -> str:
        parts = (whisper.transcribe(np.asarray(part), prompt, tokenizer.eos_token_id, barred) for part in features)
        return "".join(tokenizer.decode(tokens, skip_special_tokens=True) for tokens in parts).strip()

    encoder, decoder = (qdq_ep.InferenceSession(path, placement=arguments.placement) for path in paths)
    print(transcript(Whisper(encoder, decoder, "wgpu")))
    providers = [record.provider for session in (encoder, decoder) for record in session.explain()]
    print(f"{providers.count('wgpu')} nodes ran on the GPU and {providers.count('cpu')} on the CPU.")
    if arguments.beside_onnxruntime:
        encoder, decoder = map(onnxruntime.InferenceSession, paths)
        print("onnxruntime:", transcript(Whisper(encoder, decoder, "cpu")))


if __name__ == "__main__":
    main()
