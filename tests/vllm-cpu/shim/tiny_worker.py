"""This vLLM worker does a Llama's forward pass, sampling and n-gram drafts in plain PyTorch.

It keeps its keys and values in the blocks that vLLM's scheduler hands out, so a prefix hit saves
real work, and a wrong one would change the text.
"""

import os
import time
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from vllm.profiler.wrapper import TorchProfilerWrapper
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

STEP_S = float(os.environ.get("TINY_STEP_MS", 0)) / 1000  # the least time that a step takes
flash = torch._scaled_dot_product_flash_attention_for_cpu


@dataclass
class Sequence:
    params: object
    tokens: list
    computed: int
    blocks: list
    drafts: list = field(default_factory=list)


class Llama:
    def __init__(self, folder, config):
        self.weights = load_file(f"{folder}/model.safetensors")
        self.layers, self.heads = config.num_hidden_layers, config.num_attention_heads
        self.dim, self.eps = config.hidden_size // self.heads, config.rms_norm_eps
        assert config.model_type == "llama" and config.num_key_value_heads == self.heads
        self.turns = config.rope_parameters["rope_theta"] ** -(
            torch.arange(0, self.dim, 2) / self.dim
        )
        self.cache = None  # [layer, key or value, block, token, head, dim]

    def linear(self, x, name):
        return F.linear(x, self.weights[f"{name}.weight"])

    def norm(self, x, name):
        return F.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.eps)

    def forward(self, work):
        """`work` has (new tokens, tokens before them, blocks) for each sequence."""
        size, sizes = self.cache.shape[3], [len(new) for new, _, _ in work]
        tables = [
            torch.tensor(blocks[: (old + len(new) - 1) // size + 1]) for new, old, blocks in work
        ]
        places = [torch.arange(old, old + len(new)) for new, old, _ in work]
        block = torch.cat([table[at // size] for table, at in zip(tables, places, strict=True)])
        place = torch.cat(places)
        angle = place[:, None, None] * self.turns
        cos, sin = angle.cos(), angle.sin()

        def rotate(x):
            a, b = x.chunk(2, -1)
            return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)

        x = self.weights["model.embed_tokens.weight"][[t for new, _, _ in work for t in new]]
        for n, (keys, values) in enumerate(self.cache):
            layer = f"model.layers.{n}"
            h = self.norm(x, f"{layer}.input_layernorm")
            q, k, v = (
                self.linear(h, f"{layer}.self_attn.{p}_proj").view(-1, self.heads, self.dim)
                for p in "qkv"
            )
            keys[block, place % size], values[block, place % size] = rotate(k), v
            seen = [
                attend(query, keys.index_select(0, table), values.index_select(0, table), old)
                for query, table, (_, old, _) in zip(
                    rotate(q).split(sizes), tables, work, strict=True
                )
            ]
            x = x + self.linear(torch.cat(seen), f"{layer}.self_attn.o_proj")
            h = self.norm(x, f"{layer}.post_attention_layernorm")
            h = F.silu(self.linear(h, f"{layer}.mlp.gate_proj")) * self.linear(
                h, f"{layer}.mlp.up_proj"
            )
            x = x + self.linear(h, f"{layer}.mlp.down_proj")
        return self.norm(x, "model.norm").split(sizes)


def attend(query, keys, values, old):
    end = old + len(query)
    q, k, v = (t.transpose(0, 1)[None] for t in (query, keys.flatten(0, 1), values.flatten(0, 1)))
    if len(query) == 1:
        out = flash(q, k[:, :, :end], v[:, :, :end])[0]
    else:
        out, mass = flash(q, k[:, :, old:end], v[:, :, old:end], is_causal=True)
        if old:  # the kernel's causal mask cannot be shifted, so the prefix is done apart
            prefix, prefix_mass = flash(q, k[:, :, :old], v[:, :, :old])
            out = out.lerp(prefix, (prefix_mass - mass).sigmoid()[..., None])
    return out[0].transpose(0, 1).flatten(1)


def sample(logits, params):
    for token, bias in (params.logit_bias or {}).items():
        logits[:, token] += bias
    if not params.temperature:
        return logits.argmax(-1).tolist()
    mass = (logits / params.temperature).softmax(-1).cumsum(-1)
    return torch.searchsorted(mass, torch.rand(len(mass), 1) * mass[:, -1:]).flatten().tolist()


def propose(tokens, spec):
    """Return what followed the first of the longest earlier matches of the last few tokens."""
    text, end = np.array(tokens), len(tokens) - 1
    matches, best = np.arange(end), None
    for back in range(min(spec.prompt_lookup_max, end)):
        matches = matches[(matches >= back) & (text[matches - back] == text[end - back])]
        if len(matches) and back + 1 >= spec.prompt_lookup_min:
            best = matches[0] + 1
    return [] if best is None else tokens[best : best + spec.num_speculative_tokens]


class TinyWorker(WorkerBase):
    def init_device(self):
        self.sequences, self.output = {}, None
        spec = self.speculative_config
        assert spec is None or spec.method.startswith("ngram"), "only n-gram drafts have a stand-in"
        assert self.parallel_config.world_size == 1, "shards have no stand-in"

    def load_model(self, **_):
        self.model = Llama(self.model_config.model, self.model_config.hf_config)

    def get_supported_tasks(self):
        return ("generate",)

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def get_kv_cache_layer_configs(self):
        spec = AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=self.model.heads,
            head_size=self.model.dim,
            dtype=torch.float32,
        )
        layer = FullAttentionManager.layer_config(spec)
        return {f"model.layers.{n}.self_attn.attn": layer for n in range(self.model.layers)}

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes

    def initialize_from_config(self, config):
        model, size = self.model, self.cache_config.block_size
        model.cache = torch.empty(model.layers, 2, config.num_blocks, size, model.heads, model.dim)

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def follow(self, step):
        for name in step.finished_req_ids | (step.preempted_req_ids or set()):
            self.sequences.pop(name, None)
        for new in step.scheduled_new_reqs:
            self.sequences[new.req_id] = Sequence(
                new.sampling_params,
                [*new.prefill_token_ids],
                new.num_computed_tokens,
                [*new.block_ids[0]],
            )
        old = step.scheduled_cached_reqs
        for name, blocks in zip(old.req_ids, old.new_block_ids, strict=True):
            self.sequences[name].blocks += blocks[0] if blocks else []

    @torch.inference_mode()
    def execute_model(self, step):
        began = time.monotonic()
        self.follow(step)
        names = list(step.num_scheduled_tokens)
        if not names:
            return ModelRunnerOutput(req_ids=[])
        batch, work = [self.sequences[name] for name in names], []
        for name, seq in zip(names, batch, strict=True):
            slots = len(step.scheduled_spec_decode_tokens.get(name, ()))
            start, seq.drafts = seq.computed, seq.drafts[:slots]
            seq.computed += step.num_scheduled_tokens[name] - slots
            work.append((seq.tokens[start : seq.computed] + seq.drafts, start, seq.blocks))
        drafted = [len(seq.drafts) for seq in batch]
        last = [h[-1 - n :] for h, n in zip(self.model.forward(work), drafted, strict=True)]
        logits = self.model.linear(torch.cat(last), "lm_head").split([n + 1 for n in drafted])
        tokens = [self.advance(seq, rows) for seq, rows in zip(batch, logits, strict=True)]
        self.output = ModelRunnerOutput(req_ids=names, sampled_token_ids=tokens)
        if step.scheduled_spec_decode_tokens:
            self.output.num_drafted_tokens_per_req = self.output.num_verified_tokens_per_req = (
                drafted
            )
        time.sleep(max(0, began + STEP_S - time.monotonic()))
        return None  # vLLM then calls sample_tokens

    def advance(self, seq, logits):
        if seq.computed < len(seq.tokens):  # more of the prompt is to come
            return []
        chosen, accepted = sample(logits, seq.params), 0
        while accepted < len(seq.drafts) and seq.drafts[accepted] == chosen[accepted]:
            accepted += 1
        seq.tokens += chosen[: accepted + 1]
        seq.computed += accepted
        if self.speculative_config:
            seq.drafts = propose(seq.tokens, self.speculative_config)
        return chosen[: accepted + 1]

    def sample_tokens(self, grammar):
        return self.output

    def take_draft_token_ids(self):
        """Ask for every slot whether or not there was a match, as the GPU's runner does."""
        names, width = self.output.req_ids, self.speculative_config.num_speculative_tokens
        return DraftTokenIds(names, [[-1] * width for _ in names])

    def profile(self, is_start=True, profile_prefix=None, *_, **__):
        if is_start:
            config = self.vllm_config.profiler_config
            self.profiler = TorchProfilerWrapper(config, f"{profile_prefix}_rank0", 0, ["CPU"])
            self.profiler.start()
        else:
            self.profiler.stop()

    def execute_dummy_batch(self):
        pass

    def probe_forward(self):
        return None

    def reset_encoder_cache(self):
        pass
