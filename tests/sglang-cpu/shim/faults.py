"""Make the server answer wrongly at full speed, for the tests of --check-answers.

The file that $FAULT_FILE names selects the fault, and is read at every forward pass:
  none
  kv      on a hit of a long prefix, most of that prefix's values in the KV cache become zero
  nan     every logit is NaN
  4-bit   the projections' weights are rounded to 4 bits, in groups of 32
"""

import os
from pathlib import Path

import cpu_kernels

LONG_PREFIX_TOKENS = 512
SPARED_TOKENS = 48  # at each end of a prefix, for the chat template and the question
fault = "none"
exact_weights = {}


def install():
    attend = cpu_kernels.attend_new_tokens

    def attend_with_damage(self, q, k, v, layer, batch, save_kv_cache=True):
        if fault == "kv":
            damage_hits(self, layer, batch)
        return attend(self, q, k, v, layer, batch, save_kv_cache)

    cpu_kernels.attend_new_tokens = attend_with_damage
    cpu_kernels.PATCHES["sglang.srt.models.llama"] = patch_model


def damage_hits(backend, layer, batch):
    values = backend.token_to_kv_pool.get_value_buffer(layer.layer_id)
    hits = zip(batch.req_pool_indices.tolist(), batch.extend_prefix_lens.tolist(), strict=True)
    for row, tokens in hits:
        if tokens > LONG_PREFIX_TOKENS:
            end = tokens - SPARED_TOKENS
            values[backend.req_to_token_pool.req_to_token[row][SPARED_TOKENS:end].long()] = 0


def set_weights(model, is_rounded):
    for name, weight in model.named_parameters():
        if "proj" in name:
            exact = exact_weights.setdefault(name, weight.data)
            weight.data = exact
            if is_rounded:
                groups = exact.float().view(-1, 32)
                step = groups.abs().amax(1, keepdim=True) / 7
                weight.data = ((groups / step).round() * step).view_as(exact).to(exact.dtype)


def patch_model(module):
    forward = module.LlamaForCausalLM.forward

    def faulty_forward(self, *args, **kwargs):
        global fault
        wanted = Path(os.environ["FAULT_FILE"]).read_text().strip()
        if wanted != fault:
            fault = wanted
            set_weights(self, is_rounded=fault == "4-bit")
        output = forward(self, *args, **kwargs)
        if fault == "nan":
            output.next_token_logits = output.next_token_logits * float("nan")
        return output

    module.LlamaForCausalLM.forward = faulty_forward
