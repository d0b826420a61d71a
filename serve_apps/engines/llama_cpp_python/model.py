"""Wraps one `Llama`. Only one thread at a time may generate or embed; any thread may tokenize."""

import ctypes
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import llama_cpp
import msgspec
from llama_cpp import llama_chat_format, llama_grammar
from llama_cpp._logger import set_verbose

from serve_apps.engines.llama_cpp_python.protocol import (
    BadRequest,
    ChatRequest,
    GenerationRequest,
    GenerationState,
    TextCutter,
)
from serve_apps.engines.llama_cpp_python.settings import NO_GPU, Settings

_RANDOM_SEED = 0xFFFFFFFF
_BF16 = 30
"""The one KV type that the package has no constant for."""
_TEXTS_PER_STEP = 16


@dataclass(slots=True)
class _Tokenized:
    """Passes token ids through `Llama.embed`, which calls `encode` and `tokenize` on its input."""

    tokens: list[int]

    def encode(self, _: str) -> "_Tokenized":
        return self

    def unwrap(self) -> list[int]:
        return self.tokens


class LoadedModel:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._llama = llama = _load(settings)
        self._vocab = llama_cpp.llama_model_get_vocab(llama.model)
        self._piece = ctypes.create_string_buffer(4096)
        self._evaluate, llama.eval = llama.eval, self._evaluate_in_steps
        self._split, llama.tokenize = llama.tokenize, _Tokenized.unwrap
        self._formatter: Any = None
        self.job = GenerationState()

    def tokenize(self, prompt: str | list[int | str]) -> list[int]:
        tokens: list[int] = []
        for part in [prompt] if isinstance(prompt, str) else prompt:
            if isinstance(part, str):
                tokens += self._split(part.encode(), add_bos=not tokens, special=True)
            else:
                tokens.append(self._known_token(part))
        # Most chat templates write the first token themselves.
        return tokens[1:] if tokens[:2] == [self._llama.token_bos()] * 2 else tokens

    def tokenize_chat(self, chat: ChatRequest) -> list[int]:
        messages = msgspec.to_builtins(chat.messages)
        for message in messages:
            if isinstance(content := message.setdefault("content", ""), list):
                message["content"] = "\n".join(part["text"] for part in content)
        try:
            self._formatter = self._formatter or self._new_formatter()
            prompt = self._formatter(messages=messages, **(chat.chat_template_kwargs or {})).prompt
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRequest(f"The chat template refused the messages: {error}") from error
        return self.tokenize(prompt)

    def generate(
        self, prompt: list[int], request: GenerationRequest, emit: Callable[[str], None]
    ) -> str:
        """Emit the reply's text piece by piece, and return its `finish_reason`."""
        if not prompt:
            raise BadRequest("The prompt is empty.")
        room = self._settings.context - len(prompt)
        if room < 1:
            raise _too_long(len(prompt), self._settings.context, "context")
        asked = request.max_completion_tokens or request.max_tokens
        limit = room if asked is None or asked < 0 else min(room, asked)
        stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
        sampling, cutter, reason = self._sampling(request), TextCutter(stops), "length"
        endless = request.ignore_eos and not sampling["grammar"]
        self._keep_usable_prefix(prompt if request.cache_prompt is not False else [])
        for token in self._llama.generate(prompt, **sampling) if limit else ():
            self.job.written_tokens += 1
            ended = not endless and llama_cpp.llama_vocab_is_eog(self._vocab, token)
            if not ended and (text := cutter.feed(self._bytes_of(token))):
                emit(text)
            if ended or cutter.stopped:
                reason = "stop"
                break
            if self.job.written_tokens >= limit:
                break
        if cutter.held:
            emit(cutter.held)
        return reason

    def embed(self, inputs: Sequence[str | list[int | str]]) -> list[list[float]]:
        llama = self._llama
        texts = [_Tokenized(self.tokenize(each)) for each in inputs]
        longest = max(len(text.tokens) for text in texts)
        if longest > llama.n_batch:
            key = "context" if llama.n_batch == self._settings.context else "ubatch"
            raise _too_long(longest, llama.n_batch, key)
        if not all(inputs):
            raise BadRequest("An input is empty.")
        vectors: list[list[float]] = []
        for start in range(0, len(texts), _TEXTS_PER_STEP):
            self.job.check()
            step = texts[start : start + _TEXTS_PER_STEP]
            done, count = llama.embed(step, normalize=True, truncate=False, return_count=True)
            vectors += done
            self.job.read_tokens += count
        return vectors

    def _evaluate_in_steps(self, tokens: Sequence[int]) -> None:
        """Replaces `Llama.eval`, to report progress and allow cancellation between batches."""
        for start in range(0, len(tokens), self._llama.n_batch):
            self.job.check()
            batch = tokens[start : start + self._llama.n_batch]
            if not self.job.written_tokens and not start:
                self.job.cached_tokens = self._llama.n_tokens
            self._evaluate(batch)
            if not self.job.written_tokens:
                self.job.read_tokens += len(batch)

    def _keep_usable_prefix(self, prompt: list[int]) -> None:
        """Reset the cache if its prefix has left the sliding window; `Llama` would reuse it."""
        llama = self._llama
        shared = llama.longest_token_prefix(llama.input_ids[: llama.n_tokens].tolist(), prompt)
        window = llama_cpp.llama_model_n_swa(llama.model)
        oldest = llama_cpp.llama_memory_seq_pos_min(llama_cpp.llama_get_memory(llama.ctx), 0)
        if not shared or (window and oldest > max(0, shared - 1 - window)):
            llama.reset()
        else:
            self.job.cached_tokens = shared

    def _sampling(self, request: GenerationRequest) -> dict[str, Any]:
        sampling: dict[str, Any] = {
            name: default if (value := getattr(request, name)) is None else value
            for name, default in self._settings.sampling.items()
        }
        sampling["temp"], sampling["grammar"] = sampling.pop("temperature"), self._grammar(request)
        self._llama.set_seed(_RANDOM_SEED if request.seed is None else request.seed % 2**32)
        biases = {self._known_token(k): bias for k, bias in (request.logit_bias or {}).items()}
        if request.ignore_eos and not sampling["grammar"] and self._llama.token_eos() >= 0:
            biases[self._llama.token_eos()] = float("-inf")

        def add_biases(_: Any, logits: Any) -> Any:
            logits[list(biases)] += list(biases.values())
            return logits

        return sampling | {"logits_processor": [add_biases] if biases else None}

    def _grammar(self, request: GenerationRequest) -> Any:
        """Validate first: the package ignores a bad schema, and crashes on a bad grammar."""
        text, wanted = request.grammar, request.response_format
        if wanted and wanted.type != "text":
            schema = (wanted.json_schema or wanted).schema
            try:
                text = llama_grammar.json_schema_to_gbnf(json.dumps(schema or {"type": "object"}))
            except Exception as error:
                raise BadRequest(f"The schema of `response_format` is unusable: {error}") from error
        if not text:
            return None
        if not (trial := llama_cpp.llama_sampler_init_grammar(self._vocab, text.encode(), b"root")):
            raise BadRequest("The `grammar` or `response_format` cannot be parsed.")
        llama_cpp.llama_sampler_free(trial)
        return llama_grammar.LlamaGrammar.from_string(text, verbose=False)

    def _bytes_of(self, token: int, special: bool = False) -> bytes:
        """`Llama.detokenize` garbles a token of more than 32 bytes."""
        buffer = ctypes.create_string_buffer(256) if special else self._piece
        size = llama_cpp.llama_token_to_piece(self._vocab, token, buffer, len(buffer), 0, special)
        return ctypes.string_at(buffer, max(0, size))

    def _known_token(self, token: int) -> int:
        if not 0 <= token < self._llama.n_vocab():
            raise BadRequest(f"Token {token} is not in the model's vocabulary.")
        return token

    def _new_formatter(self) -> Any:
        llama = self._llama
        bos, eos = (
            self._bytes_of(token, special=True).decode() if token >= 0 else ""
            for token in (llama.token_bos(), llama.token_eos())
        )
        template = self._settings.chat_template or llama.metadata.get(
            "tokenizer.chat_template", llama_chat_format.CHATML_CHAT_TEMPLATE
        )
        return llama_chat_format.Jinja2ChatFormatter(template, eos_token=eos, bos_token=bos)


def _load(settings: Settings) -> Any:
    arguments = dict(settings.llama)
    for key in ("type_k", "type_v"):
        name = arguments[key].upper()
        arguments[key] = _BF16 if name == "BF16" else getattr(llama_cpp, f"GGML_TYPE_{name}")
    if arguments["n_gpu_layers"] and not llama_cpp.llama_supports_gpu_offload():
        raise SystemExit(NO_GPU)
    defaults = llama_cpp.llama_model_default_params()
    defaults.use_extra_bufts = settings.repack
    # `Llama` has no argument for repacking, and would make a private copy outside the plan.
    vars(llama_cpp.llama_cpp)["llama_model_default_params"] = lambda: defaults
    # Load verbosely, or the package hides why a load failed and where the layers went.
    llama = llama_cpp.Llama(**arguments, verbose=True)
    llama.verbose = False
    set_verbose(False)
    return llama


def _too_long(tokens: int, limit: int, key: str) -> BadRequest:
    return BadRequest(
        f"The prompt has {tokens} tokens, and the model's `{key}` is {limit}.",
        "context_length_exceeded",
        n_prompt_tokens=tokens,
        n_ctx=limit,
    )
